// The messages: edits, focus and open folds across the server's swaps, and the keys.
"use strict";

const RECONNECTING = "The connection to Tapster is lost. Trying again.";
const STILL_WRITING = "A reply is still being written.";
let focused, editors = [], openFolds = [];

htmx.config.wsReconnectDelay = (tries) => Math.min(250 * 2 ** tries, 3000);

// An edit's key is the address of its form, so an edit that was left open can be opened again.
addEventListener("load", async () => {
  for (const key of kept.keys(`${chatKey}messages/`).filter(kept.read)) {
    const line = byId(`m${key.split("/")[5]}`);
    const swap = line?.matches("article") ? "outerHTML" : "beforeend";
    await htmx.ajax("GET", key, { target: swap === "outerHTML" ? line : byId("strays"), swap });
  }
  document.querySelector(".line:target")?.scrollIntoView({ block: "center" });
});

function beforeSwap() {
  const element = document.activeElement;
  focused = { element, id: element.closest("[data-returns-to]")?.dataset.returnsTo ?? element.id };
  openFolds = all(".thought[open]").map((fold) => fold.id);
}

function afterSwap() {
  for (const id of openFolds) byId(id)?.setAttribute("open", "");
  // Only edits belong there.
  for (const line of all("#strays article")) line.remove();
  if (!focused || focused.element === document.body) return;
  if (focused.element === document.activeElement && focused.element.checkVisibility()) return;
  const choices = [focused.element, document.querySelector(".editing textarea"), byId(focused.id), draft];
  choices.find((element) => element?.checkVisibility()).focus({ preventScroll: true });
}

// The socket may replace a message while its editor is on the way. No event bubbles from it then.
function followMessage({ detail }) {
  if (!detail.target.isConnected) detail.target = byId(detail.target.id) ?? detail.target;
}

on("htmx:beforeSend", ({ detail: { target } }) => {
  if (target.matches("article.line")) target.addEventListener("htmx:beforeSwap", followMessage);
});
on("htmx:beforeSwap", beforeSwap);
on("htmx:afterSwap", afterSwap);
on("htmx:oobBeforeSwap", ({ detail }) => {
  if (detail.target.matches(".editing")) detail.shouldSwap = false;
});
on("htmx:wsBeforeMessage", () => {
  beforeSwap();
  editors = all(".editing");
});
on("htmx:wsAfterMessage", () => {
  // After a lost connection all the messages are replaced, but what is being typed there stays.
  for (const editor of editors.filter(({ isConnected }) => !isConnected)) {
    if (byId(editor.id)) byId(editor.id).replaceWith(editor);
    else byId("strays").append(editor);
    htmx.process(editor);
  }
  afterSwap();
  if (!isBusy() && byId("alert").textContent.startsWith(STILL_WRITING)) say("");
  if (byId("activity").dataset.deleted) {
    for (const form of all("[data-keeps]")) delete form.dataset.keeps;
    kept.forget(chatKey);
  }
});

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
  const editor = target.closest(".editing");
  if (key === "Escape" && editor) {
    const mayGo = !editor.matches(".is-unsaved") || confirm("Discard your changes?");
    if (mayGo) editor.querySelector("[data-discards]").click();
  } else if (key === "Escape" && isBusy()) {
    byId("stop").click();
  } else if (key === "ArrowLeft" || key === "ArrowRight") {
    const isTyping = target.matches("textarea, input") && (target !== draft || draft.value);
    const arrow = key === "ArrowLeft" ? ".previous" : ".next";
    if (!isTyping && !isBusy()) document.querySelector(`#log > :last-child ${arrow}`)?.click();
  }
});
