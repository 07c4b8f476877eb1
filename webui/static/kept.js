// What is typed into a form with data-keeps stays in this browser until it is saved or discarded.
// Each tab has its own copy, which no other changes. The latest also outlives its tab.
"use strict";

const kept = {
  read(key) {
    const text = sessionStorage.getItem(key) ?? localStorage.getItem(key) ?? "null";
    sessionStorage.setItem(key, text);
    return JSON.parse(text);
  },
  write(key, value) {
    const text = JSON.stringify(value ?? null);
    if (value) localStorage.setItem(key, text);
    else if (localStorage.getItem(key) === sessionStorage.getItem(key)) localStorage.removeItem(key);
    sessionStorage.setItem(key, text);
  },
  keys(start) {
    const keys = new Set([...Object.keys(sessionStorage), ...Object.keys(localStorage)]);
    return [...keys].filter((key) => key.startsWith(start));
  },
  move(start, newStart) {
    const records = kept.keys(start).map((key) => [key.slice(start.length), kept.read(key)]);
    kept.forget(start);
    for (const [rest, record] of records) kept.write(newStart + rest, record);
  },
  forget(start) {
    for (const key of kept.keys(start)) {
      sessionStorage.removeItem(key);
      localStorage.removeItem(key);
    }
  },
};

// Release 0.1.0 kept a draft as plain text.
for (const key of kept.keys("draft /ui/chats/")) {
  const values = { text: [localStorage.getItem(key)] };
  localStorage.setItem(`${key.slice("draft ".length)}/send`, JSON.stringify({ values }));
  localStorage.removeItem(key);
}

// For each form: its values and version as they were served, and its values as they were sent.
const served = new WeakMap(), submitted = new WeakMap();
const controlsOf = (form) => all("[name]:not([type=hidden], [type=file], button)", form);
const isTick = (control) => control.type === "checkbox";
const areSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

function valuesOf(form) {
  const values = {};
  for (const control of controlsOf(form)) {
    values[control.name] ??= [];
    if (!isTick(control) || control.checked) values[control.name].push(control.value);
  }
  return values;
}

function fill(form, { values, version }) {
  const left = structuredClone(values);
  for (const control of controlsOf(form).filter(({ name }) => name in values)) {
    if (isTick(control)) control.checked = values[control.name].includes(control.value);
    else control.value = left[control.name].shift() ?? "";
  }
  // Text that was typed over an older version must be judged against that one.
  if (version) form.elements.version.value = version;
}

function keep(form) {
  if (!form?.dataset.keeps) return;
  const before = served.get(form).values;
  const changed = Object.entries(valuesOf(form)).filter(([name, now]) => !areSame(now, before[name]));
  const record = { values: Object.fromEntries(changed), version: form.elements.version?.value };
  form.classList.toggle("is-unsaved", changed.length > 0);
  kept.write(form.dataset.keeps, changed.length ? record : null);
}

function restoreForms() {
  for (const form of all("form[data-keeps]").filter((form) => !served.has(form))) {
    served.set(form, { values: valuesOf(form), version: form.elements.version?.value });
    const record = kept.read(form.dataset.keeps);
    if (!record) continue;
    fill(form, record);
    form.closest("details")?.setAttribute("open", "");
    keep(form);
  }
}

restoreForms();
on("htmx:afterSwap", restoreForms);
on("input", ({ target }) => keep(target.form));
on("click", ({ target }) => {
  const form = target.closest("[data-discards]")?.closest("form");
  if (!form) return;
  fill(form, served.get(form));
  keep(form);
});

on("htmx:beforeRequest", ({ detail: { elt } }) => served.has(elt) && submitted.set(elt, valuesOf(elt)));
on("htmx:beforeOnLoad", ({ detail: { elt, xhr } }) => {
  const version = xhr.getResponseHeader("Tapster-Version");
  if (version) {
    // The user has now been told of the other change, so a second Save replaces it.
    elt.elements.version.value = decodeURIComponent(version);
    keep(elt);
  }
  if (xhr.status >= 300) return;
  if (elt.dataset.forgets) kept.forget(elt.dataset.forgets);
  if (elt.dataset.moves) kept.move(`${elt.dataset.moves}/`, `${xhr.getResponseHeader("HX-Redirect")}/`);
  // The draft is cleared by its receipt.
  if (served.has(elt) && !elt.matches("[data-sends]") && areSame(submitted.get(elt), valuesOf(elt))) {
    kept.write(elt.dataset.keeps, null);
  }
});

// A chat may have been deleted with its character, or from another browser.
async function forgetDeletedChats() {
  const ids = new Set(kept.keys("/ui/chats/").map((key) => key.split("/")[3]));
  if (!ids.size) return;
  const body = new URLSearchParams([...ids].map((id) => ["chat", id]));
  const answer = await fetch("/ui/deleted", { method: "POST", body }).catch(() => undefined);
  for (const id of answer?.ok ? await answer.json() : []) kept.forget(`/ui/chats/${id}/`);
}

if (!byId("room")) forgetDeletedChats();
