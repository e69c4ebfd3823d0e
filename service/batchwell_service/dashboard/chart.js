// Line charts. The drawing stretches with its box, while the labels around it are ordinary text.

import { h, redraw } from "./dom.js";
import { number } from "./format.js";
import { markLines, markStrip, placeMarks } from "./marks.js";

const BUCKETS = 400;

let hover = null; // the chart under the pointer, and where in it

/** At most two points a bucket, its lowest and its highest, so that no spike is lost. */
export function thin(points) {
  if (points.length <= 2 * BUCKETS) return points;
  const kept = [];
  for (let bucket = 0; bucket < BUCKETS; bucket++) {
    const part = points.slice((bucket * points.length) / BUCKETS, ((bucket + 1) * points.length) / BUCKETS);
    const ends = [1, -1].map((sign) => part.reduce((best, point) => (sign * point.y > sign * best.y ? point : best)));
    kept.push(...ends.sort((a, b) => a.x - b.x));
  }
  return kept;
}

/** A round range around the values, in two equal steps. */
function axis(low, high) {
  const least = (high / 2 - low / 2) || Math.abs(high) / 2 || 0.5;
  const unit = 10 ** Math.floor(Math.log10(least));
  for (const step of [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 15, 20].map((factor) => factor * unit)) {
    const start = Math.floor((low / step) * 2) * (step / 2);
    if (start + 2 * step >= high) return [start, start + 2 * step];
  }
  return [low, high];
}

function nearest(lines, place) {
  let best = null;
  for (const line of lines) {
    for (const point of line.points) {
      const [x, y] = place(point);
      const distance = Math.hypot(((x - hover.x) * hover.width) / 100, ((y - hover.y) * hover.height) / 400);
      if (!best || distance < best.distance) best = { line, point, distance };
    }
  }
  return best;
}

/**
 * `lines` are {kind, points: [{x, y}]}. `tell(point, line)` is the text beside the pointer, and `target(point)` the
 * link that a click follows, if there is one. `marks` are {x, label}, and may have a longer `detail` for their list.
 */
export function chart({ key, label, lines, xs, xLabels, floor, ceiling, area, marks = [], tell, target = () => null }) {
  const ys = lines.flatMap((line) => line.points.map((point) => point.y));
  const [low, high] = axis(floor ?? Math.min(...ys), Math.max(ceiling ?? -Infinity, floor ?? -Infinity, ...ys));
  const place = ({ x, y }) => [xs[1] > xs[0] ? ((x - xs[0]) / (xs[1] - xs[0])) * 100 : 50, 100 - ((y / 2 - low / 2) / (high / 2 - low / 2)) * 100];
  const at = (point) => ({ left: `${place(point)[0]}%`, top: `${place(point)[1]}%` });
  const follow = (event) => {
    const { left, top, width, height } = event.currentTarget.getBoundingClientRect();
    hover = { key, width, height, x: ((event.clientX - left) / width) * 100, y: ((event.clientY - top) / height) * 100 };
    redraw();
    return nearest(lines, place);
  };
  const drawn = lines.filter((line) => line.points.length);
  const paths = drawn.map(({ points, kind }) => {
    const d = `M${points.map((point) => place(point).map((n) => n.toFixed(2))).join("L")}${points[1] ? "" : "h0"}`;
    const under = `${d}V100H${place(points[0])[0].toFixed(2)}Z`;
    return [area && h(`path.area.${kind}`, { d: under }), h(`path.line.${kind}.${points[1] ? "" : "lone"}`, { d })];
  });
  const placed = placeMarks(marks, (x) => place({ x, y: 0 })[0]);
  const near = hover?.key === key ? nearest(lines, place) : null;
  const events = {
    onpointermove: follow,
    onpointerleave: () => ((hover = null), redraw()),
    onclick: (event) => {
      const found = follow(event);
      if (found && target(found.point)) location.hash = target(found.point);
    },
  };
  return h(
    "div.chart",
    markStrip(placed),
    h("div.y", [high, high / 2 + low / 2, low].map((y) => h("span", number(+y.toPrecision(12))))),
    h(
      `div.plot.${near && target(near.point) ? "clickable" : ""}`,
      { role: "img", "aria-label": label, ...events },
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }), markLines(placed), paths),
      near && h(`div.dot.${near.line.kind}`, { style: at(near.point) }),
      near && h(`div.tip.${place(near.point)[0] > 50 ? "left" : "right"}`, { style: at(near.point) }, tell(near.point, near.line)),
    ),
    h("div.x", xLabels.map((text) => h("span", text))),
  );
}
