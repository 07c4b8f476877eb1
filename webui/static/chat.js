// The chat: keys, the draft, and focus across the server's swaps.
"use strict";

const draft = byId("draft");
const draftKey = `draft ${location.pathname}`;
const RECONNECTING = "The connection to Tapster is lost. Trying again.";
const isBusy = () => Boolean(byId("activity").dataset.busy);
let restTimer, sentText, focused, impersonation;

htmx.config.wsReconnectDelay = (tries) => Math.min(250 * 2 ** tries, 3000);

function keepDraft() {
  if (draft.value) localStorage.setItem(draftKey, draft.value);
  else localStorage.removeItem(draftKey);
}

function setDraft(text) {
  draft.value = text;
  keepDraft();
}

draft.value ||= localStorage.getItem(draftKey) ?? "";
draft.addEventListener("input", () => {
  keepDraft();
  // The throttle sends the first keystroke of a burst; this sends the last.
  clearTimeout(restTimer);
  restTimer = setTimeout(() => htmx.trigger(draft, "rest"), 150);
});

on("htmx:beforeRequest", ({ detail }) => {
  if (detail.elt.id === "composer") sentText = draft.value;
  if (detail.elt.id === "impersonate") {
    impersonation = { before: draft.value, olderRun: byId("activity").dataset.run };
  }
});
on("htmx:afterRequest", ({ detail }) => {
  if (detail.elt.id === "impersonate" && !detail.successful) impersonation = undefined;
  if (detail.elt.id !== "composer" || !detail.successful) return;
  clearTimeout(restTimer);
  if (draft.value.startsWith(sentText)) setDraft(draft.value.slice(sentText.length));
  document.querySelector(".scroller").scrollTop = 0;
  draft.focus();
});

function noteFocus() {
  const element = document.activeElement;
  focused = { element, id: element.closest("[data-returns-to]")?.dataset.returnsTo ?? element.id };
}

function restoreFocus() {
  if (!focused || focused.element === document.body || focused.element.checkVisibility()) return;
  const next = document.querySelector(".editing textarea") ?? byId(focused.id);
  (next?.checkVisibility() ? next : draft).focus({ preventScroll: true });
}

on("htmx:beforeSwap", noteFocus);
on("htmx:afterSwap", restoreFocus);
on("htmx:wsBeforeMessage", noteFocus);
on("htmx:wsAfterMessage", () => {
  restoreFocus();
  showImpersonation();
});
on("htmx:oobBeforeSwap", ({ detail }) => {
  // What is being typed there must not be lost.
  if (detail.target.matches(".editing")) detail.shouldSwap = false;
});

function showImpersonation() {
  const { impersonation: text, run } = byId("activity").dataset;
  if (!impersonation || !run || run === impersonation.olderRun) return;
  setDraft([impersonation.before.trimEnd(), text.trim()].filter(Boolean).join(" "));
  if (isBusy()) return;
  impersonation = undefined;
  draft.focus();
  htmx.trigger(draft, "rest");
}

on("htmx:wsClose", ({ detail }) => {
  // The other codes come with a reason of their own, or from leaving the page.
  if (![1001, 1008].includes(detail.event.code)) say(RECONNECTING);
});
on("htmx:wsOpen", () => {
  if ([RECONNECTING, NO_ANSWER].includes(byId("alert").textContent)) say("");
  if (draft.value) htmx.trigger(draft, "rest");
});

on("keydown", (event) => {
  const { key, target } = event;
  if (event.isComposing || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (target.closest("dialog")) return;
  if (key === "Escape") {
    const cancel = target.closest(".editing")?.querySelector("[data-cancels]");
    (cancel ?? (isBusy() ? byId("stop") : undefined))?.click();
  } else if (key === "Enter" && target === draft) {
    event.preventDefault();
    byId("composer").requestSubmit();
  } else if (key === "ArrowLeft" || key === "ArrowRight") {
    const isTyping = target.matches("textarea, input") && (target !== draft || draft.value);
    const arrow = key === "ArrowLeft" ? ".previous" : ".next";
    if (!isTyping && !isBusy()) document.querySelector(`.line:last-child ${arrow}`)?.click();
  }
});
