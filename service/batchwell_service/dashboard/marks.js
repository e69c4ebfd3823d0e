// Vertical marks on a chart, with a strip of labels above it. A click on the strip lists every mark in full.

import { h, redraw } from "./dom.js";

const ROOM = 20; // the percentage of a chart's width that a label gets at least

/** What each kind of change to a stream is called, on every chart. */
export const CHANGES = { change: "change", exclusion: "exclusion", phase: "phase", snapshot: "new data" };

const opened = new Set(); // the keys of the charts whose list is open. A long list is built only then

/** There is no room to the right of such a mark, so its label is on its left. */
const isAtEnd = ({ at }) => at > 100 - ROOM;

/** Marks that are too close for a label each share the first one's. */
function groupsOf(marks) {
  const groups = [];
  for (const mark of marks) {
    const last = groups.at(-1);
    if (last && mark.at - last.at < (isAtEnd(mark) ? 2 * ROOM : ROOM)) last.marks.push(mark);
    else groups.push({ at: mark.at, marks: [mark] });
  }
  return groups;
}

function groupLabel(group, index, groups) {
  const [{ at, marks }, before, next] = [group, groups[index - 1], groups[index + 1]];
  const style = isAtEnd(group)
    ? { right: `${100 - at}%`, maxWidth: `${before ? (at - before.at) / 2 : at}%` }
    : { left: `${at}%`, maxWidth: `${((next?.at ?? 100) - at) / (next && isAtEnd(next) ? 2 : 1)}%` };
  return h(
    `span.mark-label.${isAtEnd(group) ? "before" : ""}`,
    { style, title: "List the marks" },
    h("span.clip", marks[0].label),
    marks.length > 1 && h("b", `+${marks.length - 1}`),
  );
}

/** The marks that lie in the chart, in order, each with `at`: its place as a percentage of the width. */
export const placeMarks = (marks, place) =>
  marks
    .map((mark) => ({ ...mark, at: place(mark.x) }))
    .filter(({ at }) => at >= 0 && at <= 100)
    .sort((a, b) => a.at - b.at);

export const markLines = (placed) =>
  placed.length > 0 && h("path.mark", { d: [...new Set(placed.map(({ at }) => `M${at.toFixed(1)} 0V100`))].join("") });

export function markStrip(placed, key) {
  const ontoggle = ({ target }) => (target.open ? opened.add(key) : opened.delete(key), redraw());
  return (
    placed.length > 0 &&
    h(
      "details.marks",
      { ontoggle },
      h("summary", { "aria-label": `Marks: ${placed.length}` }, groupsOf(placed).map(groupLabel)),
      h("ol", opened.has(key) && placed.map(({ label, detail }) => h("li.wrap", detail ?? label))),
    )
  );
}
