// Small parts that the views of a batch share.

import { h, redraw } from "./dom.js";
import { count, plural } from "./format.js";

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

export const isShortened = (view) => view.start > 0 || view.stop < view.total;

/** As in "rows 0–63 of 1,000". Everything here counts from 0, as a trainer's code does. */
export const extent = ({ unit, start, stop, total }) =>
  `${unit}${stop - start > 1 ? `s ${count(start)}–` : " "}${count(stop - 1)} of ${count(total)}`;

export const rest = ({ unit, stop, total }) => plural(total - stop, `more ${unit}`);

/** Says which part of `span` is shown, with buttons that call `go` with another start. */
export function pager(span, go) {
  if (!isShortened(span)) return null;
  const move = (start) => (go(Math.max(0, Math.min(start, span.total - 1))), redraw());
  const button = (text, label, start, isAtEnd) =>
    h("button.minor", { type: "button", "aria-label": `${label} ${span.unit}s`, "aria-disabled": isAtEnd, onclick: () => isAtEnd || move(start) }, text);
  function onsubmit(event) {
    event.preventDefault();
    const start = Number(event.currentTarget.querySelector("input").value.replace(/[,_\s]/g, ""));
    if (Number.isInteger(start)) move(start);
  }
  return h(
    "form.extent",
    { onsubmit },
    h("span.note", `Showing ${extent(span)}`),
    button("←", "Earlier", span.start - span.page, span.start === 0),
    button("→", "Later", span.stop, span.stop >= span.total),
    span.total > 4 * span.page && h("input", { "aria-label": `Go to ${span.unit}`, placeholder: "Go to…", inputmode: "numeric" }),
  );
}
