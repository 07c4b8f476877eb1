// The draft: sending it exactly once, and the model's suggestion for it.
"use strict";

const composer = byId("composer"), draft = byId("draft");
const chatKey = `${location.pathname}/`, sendingKey = `${chatKey}sending`;
const isBusy = () => Boolean(byId("activity").dataset.busy);
let restTimer;

draft.addEventListener("input", () => {
  // The throttle sends the first keystroke of a burst; this sends the last.
  clearTimeout(restTimer);
  restTimer = setTimeout(() => htmx.trigger(draft, "rest"), 150);
});

// Text leaves the draft only when its receipt comes back, with the answer or on the message.
// A send that is repeated has the same receipt, so the server takes it once.
on("htmx:configRequest", ({ detail }) => {
  if (!detail.elt.matches("[data-sends]") || !draft.value) return;
  const earlier = kept.read(sendingKey);
  const sending = earlier?.text === draft.value ? earlier : { text: draft.value, receipt: randomToken() };
  kept.write(sendingKey, sending);
  detail.formData.set("receipt", sending.receipt);
});

function clearSent(text) {
  clearTimeout(restTimer);
  if (draft.value.startsWith(text)) draft.value = draft.value.slice(text.length);
  keep(composer);
}

// Another tab may have opened with a copy of the draft, or of its start.
const tabs = new BroadcastChannel(chatKey);
let copied = draft.value;
draft.addEventListener("input", () => (copied = ""));
tabs.onmessage = ({ data: sent }) => {
  if (copied && sent.startsWith(copied)) clearSent(copied);
  else if (draft.value === sent) clearSent(sent);
};

function clearIfArrived(receipts) {
  const sending = kept.read(sendingKey);
  if (!receipts.includes(sending?.receipt)) return;
  clearSent(sending.text);
  tabs.postMessage(sending.text);
  kept.write(sendingKey, null);
}

const clearIfShown = () => clearIfArrived(all("[data-receipt]").map((line) => line.dataset.receipt));
clearIfShown();
on("htmx:wsAfterMessage", clearIfShown);
on("htmx:afterRequest", ({ detail }) => {
  if (!detail.successful || !("sends" in detail.requestConfig.elt.dataset)) return;
  clearIfArrived([detail.requestConfig.formData.get("receipt")]);
  document.querySelector(".scroller").scrollTop = 0;
  draft.focus();
});

// A suggestion may finish a word, but only of the text that it was made for.
function joined(suggestion, madeFor) {
  if (!/\S$/.test(draft.value)) return suggestion.trimStart();
  return draft.value.trim() === madeFor ? suggestion : ` ${suggestion.trimStart()}`;
}

on("click", ({ target }) => {
  const text = target.dataset.suggests;
  if (text === undefined) return;
  draft.focus();
  draft.setSelectionRange(draft.value.length, draft.value.length);
  // Unlike an assignment, this can be undone.
  document.execCommand("insertText", false, joined(text, target.dataset.follows));
}, { capture: true });

draft.addEventListener("paste", (event) => {
  // Text that is copied from an office program comes with a picture of itself.
  const { files, types } = event.clipboardData;
  if (!fileInput || !files.length || types.includes("text/plain")) return;
  event.preventDefault();
  takeFiles(files);
});

draft.addEventListener("keydown", (event) => {
  const isPlain = !(event.isComposing || event.altKey || event.shiftKey);
  // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
  const sends = event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || !isPlain || !sends) return;
  event.preventDefault();
  if (!event.repeat && (draft.value || !isBusy())) composer.requestSubmit();
});
