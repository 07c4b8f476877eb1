// What every page needs: errors in plain words, clicks that act once, dialogs and dropped files.
"use strict";

const on = (name, listener, options) => document.addEventListener(name, listener, options);
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
// randomUUID is missing where a phone reaches the page over plain HTTP.
const randomToken = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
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
  const alert = byId("alert"), isPoll = detail.requestConfig.elt.matches("[data-polls]");
  // A poll must not take away the answer to a click.
  if (detail.successful && (!isPoll || alert.textContent === NO_ANSWER)) alert.textContent = "";
});

// A click is lost if its button is replaced while it is pressed, or while its request is on the way.
on("htmx:beforeSwap", ({ detail }) => {
  const isBusy = document.querySelector("button:active, .button:active, button.htmx-request, form.htmx-request");
  if (isBusy && detail.requestConfig.elt.matches("[data-polls]")) detail.shouldSwap = false;
});

// The QR code for a phone carries the key.
const scannedKey = new URLSearchParams(location.hash.slice(1)).get("key");
if (scannedKey) {
  history.replaceState(null, "", location.pathname);
  addEventListener("load", () => {
    const field = document.querySelector("input[name=key]");
    if (field) field.value = scannedKey;
    field?.form.requestSubmit();
  });
}
on("htmx:afterSwap", ({ target }) => {
  if (target.matches("dialog")) target.showModal();
});

// Acting once. The server makes one chat for one visit's token, however often it is asked.
const DOUBLE_TAP_MILLISECONDS = 400, DOUBLE_TAP_PIXELS = 24;
let visit = randomToken(), isLeaving = false, lastTap;

addEventListener("pageshow", ({ persisted }) => {
  if (persisted) [visit, isLeaving] = [randomToken(), false];
});
on("htmx:configRequest", ({ detail }) => (detail.headers["Tapster-Visit"] = visit));
on("htmx:beforeOnLoad", ({ detail }) => (isLeaving ||= Boolean(detail.xhr.getResponseHeader("HX-Redirect"))));
on("htmx:confirm", (event) => {
  if (isLeaving || event.detail.elt.matches(".htmx-request:not([hx-sync])")) event.preventDefault();
});

function isSecondOfTwo(click) {
  // Not every phone counts its taps.
  const before = lastTap;
  lastTap = click.detail && matchMedia("(pointer: coarse)").matches ? click : undefined;
  return click.detail > 1 || (before && lastTap
    && click.timeStamp - before.timeStamp < DOUBLE_TAP_MILLISECONDS
    && Math.hypot(click.x - before.x, click.y - before.y) < DOUBLE_TAP_PIXELS);
}

// The second click may land on another button, as Send takes the place of Stop.
on("click", (event) => {
  if (isSecondOfTwo(event) && event.target.closest("button:not([data-repeats])")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, { capture: true });

on("click", ({ target }) => {
  byId(target.closest("[data-opens]")?.dataset.opens)?.showModal();
  if (target.matches("[data-closes]")) target.closest("dialog").close();
  if (target.id === "alert") target.textContent = "";
});

// Files, chosen or dropped. They are remembered, so that a report can offer to send one again.
const fileInput = document.querySelector("[data-takes-drops]");
const chosenFiles = new Map();

function takeFiles(files) {
  fileInput.files = files;
  fileInput.dispatchEvent(new Event("change", { bubbles: true }));
}

if (fileInput) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  on("dragover", (event) => hasFiles(event) && event.preventDefault());
  on("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    takeFiles(event.dataTransfer.files);
  });
  on("htmx:configRequest", ({ detail }) => {
    for (const file of fileInput.files) chosenFiles.set(file.name, file);
    const again = chosenFiles.get(detail.elt.dataset.resends);
    if (again) detail.formData.append("files", again);
  });
  on("htmx:afterRequest", ({ detail }) => {
    // Or choosing the same file again would not count as a change.
    if (detail.elt === fileInput.form) fileInput.value = "";
  });
}
