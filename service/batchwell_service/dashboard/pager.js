// Paging through a list that is too long to show whole.
// A span is {unit, start, stop, total, page}: the items that are shown, of how many, and how many make a page.

import { h, redraw } from "./dom.js";
import { count, plainNumber } from "./format.js";

export const isShortened = ({ start, stop, total }) => start > 0 || stop < total;

/** As in "rows 0–63 of 1,000". */
const extent = ({ unit, start, stop, total }, base) =>
  `${unit}${stop - start > 1 ? `s ${count(start + base)}–` : " "}${count(stop - 1 + base)} of ${count(total)}`;

/**
 * Says which part of `span` is shown, with buttons that call `go` with another start.
 * `base` is the number that the first item is given. The parts of a batch count from 0, as a trainer's code does.
 */
export function pager(span, go, base = 0) {
  if (!isShortened(span)) return null;
  const move = (start) => (go(Math.max(0, Math.min(start, span.total - 1))), redraw());
  // A button at its end is not `disabled`, since it would lose the focus.
  const button = (text, label, start, isAtEnd) =>
    h("button.minor", { type: "button", "aria-label": `${label} ${span.unit}s`, "aria-disabled": isAtEnd, onclick: () => isAtEnd || move(start) }, text);
  function onsubmit(event) {
    event.preventDefault();
    const input = event.currentTarget.querySelector("input");
    const typed = plainNumber(input.value);
    if (/^\d+$/.test(typed)) return move(typed - base);
    input.setCustomValidity("Give a whole number, such as 1234 or 1,234.");
    input.reportValidity();
  }
  const oninput = (event) => event.currentTarget.setCustomValidity("");
  return h(
    "form.pager",
    { onsubmit },
    h("span.note", `Showing ${extent(span, base)}`),
    button("←", "Earlier", span.start - span.page, span.start === 0),
    button("→", "Later", span.stop, span.stop >= span.total),
    span.total > 4 * span.page && h("input", { "aria-label": `Go to ${span.unit}`, placeholder: "Go to…", inputmode: "numeric", oninput }),
  );
}
