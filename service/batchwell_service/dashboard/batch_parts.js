// Small parts that the views of a batch share.

import { h, redraw } from "./dom.js";

/** A node whose many children are made once for each `key`, and not again with each second's drawing. */
export function once(selector, key, children) {
  const isDrawn = [...document.querySelectorAll("[data-kept]")].some((node) => node.dataset.key === key && node.firstChild);
  if (isDrawn) setTimeout(() => document.querySelector("[data-once]:empty") && redraw()); // its parent was replaced
  return h(selector, { "data-key": key, "data-kept": "", "data-once": "" }, isDrawn ? null : h("div", children()));
}

export const failure = (error) => h("pre.error.wrap", { role: "alert" }, error.message);

export const mark = (row) =>
  !row.valid &&
  h("span.badge.warn", { title: row.replaced ? "It replaces a bad or excluded sample" : "It only fills the last step" }, row.replaced ? "stand-in" : "filler");
