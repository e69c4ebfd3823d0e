// One chart of a run: its attempts, its marks, and the values that are not finite.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, number, plural, positionOf, sum } from "./format.js";
import { CHANGES } from "./marks.js";
import { openPoint, originPanel } from "./run_origin.js";

const NOT_FINITE = { nan: NaN, inf: Infinity, "-inf": -Infinity };
const PARAMETERS = { world_size: "world size", batch_size: "batch size" };

const pointOf = ([x, y, id]) => ({ x, y: NOT_FINITE[y] ?? y, id });

const spell = (y, format) => (Number.isFinite(y) ? format(y) : String(y).replace("Infinity", "∞"));

function describeMark(mark, unit) {
  if (mark.kind === "reload") return ["reload", `first value after the reload of ${new Date(mark.time * 1000).toLocaleString()}`];
  if (mark.kind === "rewind") return ["back", `the trainer went back to here from ${unit} ${count(mark.after)}`];
  if (mark.kind === "change") {
    const label = mark.what.map((kind) => CHANGES[kind] ?? "change").join(", ") || "change";
    return [label, `${label} in stream ${mark.stream}, from ${positionOf(mark)}`];
  }
  const differences = Object.entries(mark.differences).map(([key, [old, now]]) => `, ${PARAMETERS[key] ?? key} ${old ?? "none"} → ${now ?? "none"}`);
  return [`restart${differences.join("")}`, `restart after ${unit} ${count(mark.after)}${differences.join("")}`];
}

const eventOf = ({ kind, time, stream, epoch, offset, reporter }) => `${kind} ${time} ${stream} ${epoch} ${offset} ${reporter}`;

/** Both curves of a chart mark the same events, each at its own next value. The first curve's marks stand for both. */
function marksOf({ curves: [first, second], unit }) {
  const known = new Set(first.marks.map(eventOf));
  const marks = [...first.marks, ...(second?.marks.filter((mark) => !known.has(eventOf(mark))) ?? [])].map((mark) => {
    const [label, detail] = describeMark(mark, unit);
    return { x: mark.x, label, detail: `${unit} ${count(mark.x)}: ${detail}` };
  });
  return [...new Map(marks.map((mark) => [mark.detail, mark])).values()];
}

function linesOf({ curves, title }) {
  return curves.flatMap(({ metric, lines }) =>
    lines.map((line) => {
      const [[first, last], latest] = [line.attempts, lines.at(-1).attempts[1]];
      const attempt = latest === 1 ? "" : first === last ? `attempt ${last} of ${latest}` : `attempts 1 to ${last} of ${latest}`;
      const kind = `${metric === title ? "first" : "second"}${last < latest ? ".earlier" : ""}`;
      return { ...line, metric, attempt, kind, points: line.points.map(pointOf) };
    }),
  );
}

/** Turns a chart as the service gives it into what is drawn. This runs once for each answer, not for each redraw. */
export const prepareChart = (given) => ({ ...given, key: `${given.unit} ${given.title}`, lines: linesOf(given), marks: marksOf(given) });

function notFinite({ lines, unit }, pick) {
  const total = sum(lines, (line) => line.not_finite);
  const line = lines.findLast((each) => each.not_finite);
  const point = line?.points.find(({ y }) => !Number.isFinite(y));
  const which = total <= 1 ? "" : line.attempt ? `first of ${line.attempt}: ` : "first: ";
  return (
    total > 0 &&
    h(
      "p.not-finite-note",
      h("span.error", `${plural(total, "value")} ${total === 1 ? "is" : "are"} not finite`),
      h("button.plain", { onclick: () => pick(point, line) }, `${which}${spell(point.y)} at ${unit} ${count(point.x)}`),
    )
  );
}

function notes({ lines, curves }) {
  const [all, drawn] = [sum(lines, (line) => line.count), sum(lines, (line) => line.points.length)];
  const joined = lines.find(({ attempts }) => attempts[0] < attempts[1]);
  return [
    drawn < all && `${count(drawn)} of ${count(all)} values are drawn: the highs and lows. Zoom in for the rest.`,
    !all && "No values in this range.",
    lines.length > curves.length && "Earlier attempts are paler.",
    joined && `Attempts 1 to ${joined.attempts[1]} share one line.`,
    curves.some((curve) => !curve.has_all_marks) && "Only the latest marks are kept.",
  ].filter(Boolean);
}

/** `path` is the run's route, and `zoom(unit, range)` shows a range, or with null the whole run. */
export function runChart(path, prepared, zoom) {
  const { key, title, unit, whole, range, curves, lines, marks } = prepared;
  const told = (point, line) => `${spell(point.y, (y) => +y.toPrecision(6))} at ${unit} ${count(point.x)}${line.attempt && `, ${line.attempt}`}`;
  const pick = (point, line) => openPoint({ path, key, point, line, title: `${line.metric} ${told(point, line)}` });
  const zoomTo = (from, to) => {
    const [low, high] = [Math.max(whole[0], Math.floor(from)), Math.min(whole[1], Math.ceil(to))];
    zoom(unit, low > high || (low === whole[0] && high === whole[1]) ? null : [low, high]);
  };
  const legend = ({ metric, last }) =>
    h(`h3.legend.${metric === title ? "first" : "second"}`, h("span.wrap", metric), h("b", { title: last[1] }, spell(pointOf(last).y, number)));
  const texts = notes(prepared);
  return h(
    "section.card.curve",
    { "data-key": key },
    h("header", curves.map(legend)),
    chart({ key, label: `${curves[0].metric} by ${unit}`, lines, marks, xs: range, xLabels: range.map((x) => `${unit} ${count(x)}`), tell: told, pick, zoom: zoomTo }),
    notFinite(prepared, pick),
    texts.length > 0 && h("p.note", texts.join(" ")),
    originPanel(path, key),
  );
}
