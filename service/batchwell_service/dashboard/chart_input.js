// The pointer and the keyboard on a chart: which point they are at, and choosing a point or a range.

import { redraw } from "./dom.js";

const LEAST_DRAG = 8; // pixels. A shorter move is a click
const ZOOM_STEP = 4;

let cursor = null; // the chart's key, with the pointer's place in percent, or else the point that the keyboard is at
let drag = null; // the chart's key, and where the button went down

/** Height counts a quarter, so that a spike is easy to hit. On a tie, the line that is drawn on top wins. */
function nearest({ lines, place }) {
  let best = null;
  for (const line of lines) {
    for (const point of line.points) {
      const [x, y] = place(point);
      const vertical = Number.isFinite(point.y) ? ((y - cursor.y) * cursor.height) / 400 : 2;
      const distance = Math.hypot(((x - cursor.x) * cursor.width) / 100, vertical);
      if (!best || distance <= best.distance) best = { line, point, distance };
    }
  }
  return best;
}

const inOrder = ({ lines }) => lines.flatMap((line) => line.points.map((point) => ({ line, point }))).sort((a, b) => a.point.x - b.point.x);

/** A refresh or a zoom may have thinned the keyboard's point away. Then it is at the next one. */
function indexOf(all, { point, line }) {
  const same = all.findIndex((each) => each.point.id === point.id && each.line.kind === line.kind);
  const next = all.findIndex((each) => each.point.x >= point.x);
  return same >= 0 ? same : next >= 0 ? next : all.length - 1;
}

/** The point of this chart that the pointer or the keyboard is at, as {point, line}. */
export function cursorOf(plot) {
  if (cursor?.key !== plot.key) return null;
  if (!cursor.point) return nearest(plot);
  const all = inOrder(plot);
  return all[indexOf(all, cursor)];
}

/** The range that is being dragged over, in percent. */
export function draggedOf({ key }) {
  if (drag?.key !== key || cursor?.key !== key || !(Math.abs(cursor.x - drag.x) * cursor.width >= LEAST_DRAG * 100)) return null;
  return [drag.x, cursor.x].map((x) => Math.max(0, Math.min(100, x))).sort((a, b) => a - b);
}

function onKey(plot, event) {
  const { key, xs, pick, zoom } = plot;
  const [all, current] = [inOrder(plot), cursorOf(plot)];
  const at = current ? indexOf(all, current) : -1;
  const go = (index) => (cursor = all.length ? { key, ...all[Math.max(0, Math.min(all.length - 1, index))] } : null);
  const scale = (factor) => {
    const [middle, half] = [current?.point.x ?? xs[0] / 2 + xs[1] / 2, Math.max(2, ((xs[1] - xs[0]) * factor) / 2)];
    if (current) go(at);
    zoom?.(middle - half, middle + half);
  };
  const action = {
    ArrowLeft: () => go(current ? at - 1 : Infinity),
    ArrowRight: () => go(at + 1),
    PageUp: () => go(at - 25),
    PageDown: () => go(at + 25),
    Home: () => go(0),
    End: () => go(Infinity),
    Enter: () => current && pick(current.point, current.line),
    "+": () => scale(1 / ZOOM_STEP),
    "-": () => scale(ZOOM_STEP),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
  redraw();
}

/** The event handlers of a chart's plot. */
export function inputOf(plot) {
  const { key, xs, pick, zoom } = plot;
  const follow = (event) => {
    const { left, top, width, height } = event.currentTarget.getBoundingClientRect();
    cursor = { key, width, height, x: ((event.clientX - left) / width) * 100, y: ((event.clientY - top) / height) * 100 };
    redraw();
  };
  const leave = () => {
    if (cursor?.key === key) cursor = null;
    if (drag?.key === key) drag = null;
    redraw();
  };
  const onpointerdown = (event) => {
    if (event.button !== 0) return;
    follow(event);
    drag = { key, x: cursor.x };
    event.currentTarget.setPointerCapture(event.pointerId);
  };
  const onpointerup = (event) => {
    if (drag?.key !== key) return;
    follow(event);
    const [range, found] = [draggedOf(plot), nearest(plot)];
    drag = null;
    if (range) zoom?.(...range.map((percent) => xs[0] + (percent / 100) * (xs[1] - xs[0])));
    else if (found) pick(found.point, found.line);
  };
  const choosing = pick && { onpointerdown, onpointerup, onblur: leave, onkeydown: (event) => onKey(plot, event) };
  return { onpointermove: follow, onpointerleave: leave, ...choosing };
}
