// Vertical marks on a chart, with a strip of labels above it. A click on the strip lists every mark in full.

import { h } from "./dom.js";

const ROOM = 22; // the percentage of a chart's width that a label gets at least

/** Marks that are too close for a label each share the first one's. Each group says how far its label may reach. */
function groupsOf(marks) {
  const groups = [];
  for (const mark of marks) {
    const last = groups.at(-1);
    if (last && Math.min(mark.at, 100 - ROOM) - last.at < ROOM) last.marks.push(mark);
    else groups.push({ at: mark.at, marks: [mark] });
  }
  return groups.map((group, index) => ({ ...group, end: Math.min(groups[index + 1]?.at ?? 100, index + 1 < groups.length ? 100 - ROOM : 100) }));
}

function groupLabel({ at, end, marks }, index, groups) {
  const isAtEnd = at > 100 - ROOM; // there is no room to its right, so the label ends at its mark
  const from = index ? 100 - ROOM : 0;
  const style = isAtEnd ? { right: `${100 - at}%`, maxWidth: `${Math.max(at - from, 12)}%` } : { left: `${at}%`, maxWidth: `${end - at}%` };
  return h(
    `span.mark-label.${isAtEnd ? "before" : ""}`,
    { style, title: groups[index].marks.slice(0, 20).map(({ label }) => label).join("\n") },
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

export const markStrip = (placed) =>
  placed.length > 0 &&
  h(
    "details.marks",
    h("summary", { "aria-label": `Marks: ${placed.length}` }, groupsOf(placed).map(groupLabel)),
    h("ol", placed.map(({ label, detail }) => h("li.wrap", detail ?? label))),
  );
