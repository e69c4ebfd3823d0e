// Line charts. The drawing stretches with its box, while the labels around it are ordinary text.

import { cursorOf, draggedOf, inputOf } from "./chart_input.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { markLines, markStrip, placeMarks } from "./marks.js";

/** A round range around the values, in two equal steps. */
function axis(low, high) {
  if (!(low <= high)) return [0, 1]; // there is no finite value
  const least = (high / 2 - low / 2) || Math.abs(high) / 2 || 0.5;
  const unit = 10 ** Math.floor(Math.log10(least));
  for (const step of [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 15, 20].map((factor) => factor * unit)) {
    const start = Math.floor((low / step) * 2) * (step / 2);
    if (start + 2 * step >= high && Number.isFinite(start + 2 * step)) return [start, start + 2 * step];
  }
  return [low, high];
}

const isFinitePoint = ({ y }) => Number.isFinite(y);

function linePaths({ points, kind }, place, area) {
  const places = points.filter(isFinitePoint).map(place);
  if (!places.length) return null;
  const d = `M${places.map(([x, y]) => `${x.toFixed(2)},${y.toFixed(2)}`).join("L")}h0`;
  const isLone = places.every(([x, y]) => x === places[0][0] && y === places[0][1]);
  return [area && h(`path.area.${kind}`, { d: `${d}V100H${places[0][0].toFixed(2)}Z` }), h(`path.line.${kind}.${isLone ? "lone" : ""}`, { d })];
}

/** NaN and infinity have no height, so each is a line from edge to edge, with a dot at its end. */
function notFinitePaths(lines, place) {
  const places = lines.flatMap(({ points }) => points.filter((point) => !isFinitePoint(point)).map(place));
  const path = (selector, each) => h(selector, { d: places.map(([x, y]) => each(x.toFixed(2), y)).join("") });
  return places.length > 0 && [path("path.not-finite", (x) => `M${x} 0V100`), path("path.not-finite-dot", (x, y) => `M${x} ${y}h0`)];
}

/**
 * `lines` are {kind, points: [{x, y}]}, and `tell(point, line)` is the text beside the pointer. `marks` are {x, label},
 * and may have a longer `detail` for their list.
 *
 * With `pick(point, line)`, a point can be chosen by a click or by the keyboard. With `zoom(from, to)`, so can a range.
 */
export function chart({ key, label, lines, xs, xLabels, floor, ceiling, area, marks = [], tell, pick, zoom }) {
  const ys = lines.flatMap((line) => line.points.filter(isFinitePoint).map((point) => point.y));
  const [low, high] = axis(floor ?? Math.min(...ys), Math.max(ceiling ?? -Infinity, floor ?? -Infinity, ...ys));
  const across = (x) => (xs[1] > xs[0] ? ((x - xs[0]) / (xs[1] - xs[0])) * 100 : 50);
  const down = (y) => (Number.isFinite(y) ? 100 - ((y / 2 - low / 2) / (high / 2 - low / 2)) * 100 : y < 0 ? 100 : 0);
  const place = ({ x, y }) => [across(x), down(y)];
  const at = (point) => ({ left: `${across(point.x)}%`, top: `${down(point.y)}%` });
  const plot = { key, lines, xs, place, pick, zoom };
  const [placed, near, dragged] = [placeMarks(marks, across), cursorOf(plot), draggedOf(plot)];
  return h(
    "div.chart",
    markStrip(placed, key),
    h("div.y", [high, high / 2 + low / 2, low].map((y) => h("span", ys.length || floor != null ? number(+y.toPrecision(12)) : ""))),
    h(
      `div.plot.${pick ? "clickable" : ""}`,
      { role: pick ? "application" : "img", tabindex: pick && 0, "aria-label": label, ...inputOf(plot) },
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
        markLines(placed),
        lines.map((line) => linePaths(line, place, area)),
        notFinitePaths(lines, place),
      ),
      dragged && h("div.dragged", { style: { left: `${dragged[0]}%`, right: `${100 - dragged[1]}%` } }),
      near && h(`div.dot.${isFinitePoint(near.point) ? near.line.kind : "down"}`, { style: at(near.point) }),
      near && h(`div.tip.${across(near.point.x) > 50 ? "left" : "right"}`, { style: at(near.point), role: "status" }, tell(near.point, near.line)),
    ),
    h("div.x", xLabels.map((text) => h("span", text))),
  );
}
