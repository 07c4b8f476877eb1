// What every page needs: errors in plain words, dialogs, and dropped files.
"use strict";

const on = (name, listener) => document.addEventListener(name, listener);
const byId = (id) => document.getElementById(id);
const NO_ANSWER = "Tapster does not answer. What you typed is kept.";

function say(message) {
  const alert = byId("alert");
  // Everything outside an open dialog is hidden from view and from screen readers.
  (document.querySelector("dialog[open]:not(#inspector)") ?? document.body).append(alert);
  alert.textContent = message;
}

on("htmx:responseError", (event) => say(event.detail.xhr.responseText));
on("htmx:sendError", () => say(NO_ANSWER));
on("htmx:afterRequest", ({ detail }) => {
  if (detail.successful) byId("alert").textContent = "";
  // Or choosing the same file again would not count as a change.
  if (detail.elt.matches("[data-resets]")) detail.elt.querySelector("[type=file]").value = "";
});
on("htmx:afterSwap", ({ target }) => {
  if (target.matches("dialog")) target.showModal();
});

on("click", ({ target }) => {
  byId(target.closest("[data-opens]")?.dataset.opens)?.showModal();
  if (target.matches("[data-closes]")) target.closest("dialog").close();
  if (target.id === "alert") target.textContent = "";
});

const dropInput = document.querySelector("[data-takes-drops]");
if (dropInput) {
  on("dragover", (event) => event.preventDefault());
  on("drop", (event) => {
    event.preventDefault();
    dropInput.files = event.dataTransfer.files;
    if (dropInput.files.length) dropInput.dispatchEvent(new Event("change", { bubbles: true }));
  });
}
