// Graphs, drawn in columns from the request to the answer, with each node's load.

import { bar, empty, h } from "./dom.js";
import { count, duration, number, percent, plural } from "./format.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [212, 112, 64, 28];

export function graphs(status) {
  if (!status.graphs.length) return empty("No graphs", "Nodes under ", h("code", "[graphs.NAME.nodes]"), " in the config appear here.");
  return status.graphs.map(card);
}

/** Each node's column and row. An edge that skips columns gets a free row in each, so it runs behind no node. */
function layOut(graph) {
  const [columns, places] = [[], new Map()];
  const put = (column) => {
    const place = { column, row: (columns[column] ??= []).length };
    columns[column].push(place);
    return place;
  };
  for (const node of graph.nodes) places.set(node.name, put(Math.max(-1, ...node.after.map((name) => places.get(name).column)) + 1));
  const routes = graph.edges.map((ends) => {
    const [from, to] = ends.map((name) => places.get(name));
    return [from, ...Array.from({ length: to.column - from.column - 1 }, (_, at) => put(from.column + 1 + at)), to];
  });
  const rows = Math.max(...columns.map((column) => column.length));
  for (const place of columns.flat()) {
    place.x = place.column * (WIDTH + ACROSS);
    place.y = (place.row + (rows - columns[place.column].length) / 2) * (HEIGHT + DOWN);
  }
  return { places, routes, width: columns.length * (WIDTH + ACROSS) - ACROSS, height: rows * (HEIGHT + DOWN) - DOWN };
}

function edge([from, ...rest]) {
  let y = from.y + HEIGHT / 2;
  const curves = rest.map((to, at) => {
    const middle = to.x - ACROSS / 2;
    const curve = `C${middle} ${y} ${middle} ${(y = to.y + HEIGHT / 2)} ${to.x} ${y}`;
    return curve + (at < rest.length - 1 ? `h${WIDTH}` : "m-7 -5l7 5l-7 5");
  });
  return h("path.edge", { d: `M${from.x + WIDTH} ${from.y + HEIGHT / 2}${curves.join("")}` });
}

function box(node, { x, y }) {
  const { load } = node;
  const tone = load.busy_ratio > 0.85 || !load.workers ? "warn" : "";
  const batch = node.max_batch > 1 ? ` · batch ${number(load.batch_size)}` : "";
  return h(
    `div.node.${tone}`,
    { style: { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` } },
    h("div.split", h("b.clip", { title: node.name }, node.name), h("span.note", `${node.kind} × ${load.workers}`)),
    h("div.gauge", bar(load.busy_ratio, tone), `${percent(load.busy_ratio)} busy`),
    h("span.note", `${count(load.queue_depth)} queued${batch}`, load.failures > 0 && h("span.error", ` · ${count(load.failures)} failed`)),
    h("span.note", `median ${duration(load.latency_p50_seconds)} · p99 ${duration(load.latency_p99_seconds)}`),
  );
}

function card(graph) {
  const { places, routes, width, height } = layOut(graph);
  const { load } = graph;
  const totals = `${plural(load.answered, "answer")}, ${count(load.failed)} failed, ${count(load.refused)} refused`;
  return h(
    "section.card.graph",
    { "data-key": graph.name },
    h(
      "header",
      h("h2", graph.name),
      h(`span.badge.${load.requests_per_second ? "good" : "quiet"}`, `${number(load.requests_per_second)} requests/s`),
      h("span.note", `median ${duration(load.latency_p50_seconds)} · p99 ${duration(load.latency_p99_seconds)} · ${totals}`),
    ),
    h(
      "div.scroll",
      h(
        "div.drawing",
        { style: { width: `${width}px`, height: `${height}px` } },
        h("svg", { width, height }, routes.map(edge)),
        graph.nodes.map((node) => box(node, places.get(node.name))),
      ),
    ),
    graph.nodes.map((node) => node.last_error && h("p.note.wrap", h("span.error", `Last error in ${node.name}: `), node.last_error)),
  );
}
