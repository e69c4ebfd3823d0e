// The overview: the service in figures, each stream with its verdict, and the workers.

import { chart } from "./chart.js";
import { bar, h, link, table } from "./dom.js";
import { bytes, count, duration, number, percent, plural } from "./format.js";

const CAUSES = {
  idle: ["Idle", "quiet"],
  unknown: ["Measuring", "quiet"],
  trainer: ["Keeping up", "good"],
  op: ["Slow stage", "warn"],
  storage: ["Slow storage", "warn"],
  network: ["Slow network", "warn"],
  memory: ["Short of memory", "warn"],
  queue: ["Queue too short", "warn"],
  service: ["Service saturated", "warn"],
};
const STAGES_SHOWN = 7;

export function overview(status) {
  const streams = [...status.streams].sort((a, b) => (a.verdict.cause === "idle") - (b.verdict.cause === "idle"));
  return [figures(status), streams.map((stream) => card(stream, status)), replicas(status), workers(status.workers)];
}

function figures({ service, streams, graphs }) {
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const figure = (name, value, note) => h("div.card.figure", h("h3", name), h("strong", value), h("span.note", note));
  const [hits, lookups] = [sum(streams.map((s) => s.cache_hits)), sum(streams.map((s) => s.cache_hits + s.cache_misses))];
  const [restarts, own] = [service["workers/restarts"], service["workers/private_bytes"] + service["service/private_bytes"]];
  return h(
    "section.figures",
    streams.length
      ? figure("Samples a second", number(sum(streams.map((s) => s.samples_per_second))), `to ${plural(sum(streams.map((s) => s.subscriptions)), "trainer")}`)
      : figure("Requests a second", number(sum(graphs.map((g) => g.load.requests_per_second))), `through ${plural(graphs.length, "graph")}`),
    figure("Workers busy", percent(service["workers/busy_ratio"]), `${count(service["workers/alive"])} alive, ${plural(restarts, "restart")}`),
    figure("Batch memory", bytes(service["memory/bytes"]), `of ${bytes(service["memory/limit_bytes"])}`),
    figure("Sample cache", bytes(service["cache/bytes"]), lookups ? `${percent(hits / lookups)} hits; room for ${bytes(service["cache/limit_bytes"])}` : "not in use"),
    figure("Service CPU", percent(service["service/cpu_ratio"]), `${bytes(own)} with its workers`),
  );
}

function card(stream, status) {
  const [title, tone] = CAUSES[stream.verdict.cause] ?? CAUSES.unknown;
  const epoch = stream.batch_size ? plural(stream.samples, "sample") : `${count(stream.samples)} bucketed ${stream.samples === 1 ? "batch" : "batches"}`;
  const size = stream.samples ? epoch : "a generator";
  const isResting = stream.verdict.cause === "idle" && !stream.history.some(([, rate]) => rate);
  return h(
    "section.card.stream",
    { "data-key": stream.name },
    h(
      "header",
      h("h2", stream.name),
      h(`span.badge.${tone}`, title),
      h("span.note", size, ` · ${count(stream.batches_served)} batches sent`),
      stream.samples && h("a.push", { href: link("batches", { stream: stream.name }) }, "Browse batches"),
    ),
    !isResting && [
      h(`p.verdict.${tone}`, stream.verdict.text.split("`").map((part, at) => (at % 2 ? h("code", part) : part))),
      h(
        "div.panels",
        panel("Throughput", `${number(stream.samples_per_second)} samples/s`, live(stream, 1, status, "samples/s")),
        panel("Batches ready", `${stream.queue_depth} of ${stream.queue_limit}`, live(stream, 2, status, "ready", stream.queue_limit)),
        stages(stream),
      ),
    ],
    stream.trainers.length > 0 && trainers(stream),
    stream.bad_samples > 0 && badSamples(stream),
  );
}

const panel = (title, value, body) => h("div.panel", h("h3", title, h("b", value)), body);

function live(stream, column, { time, started }, unit, ceiling) {
  const span = Math.min(300, Math.max(60, Math.ceil((time - started) / 60) * 60));
  const end = stream.history.at(-1)?.[0] ?? time;
  const points = stream.history.map((row) => ({ x: row[0] - end, y: row[column] })).filter(({ x }) => x >= -span);
  return chart({
    key: `${stream.name}/${column}`,
    label: `${unit} of ${stream.name}`,
    lines: [{ kind: column === 1 ? "first" : "second", points }],
    xs: [-span, 0],
    xLabels: [`${span / 60} min ago`, "now"],
    floor: 0,
    ceiling,
    area: true,
    tell: ({ x, y }) => `${number(y)} ${unit}, ${count(-x)} s ago`,
  });
}

function stages(stream) {
  const all = Object.entries(stream.stages).sort((a, b) => b[1] - a[1]);
  const total = all.reduce((sum, [, seconds]) => sum + seconds, 0);
  const rows = all.slice(0, STAGES_SHOWN).filter(([, seconds]) => seconds >= total / 200);
  return panel(
    "Time in a batch",
    stream.batches_timed ? duration(total / stream.batches_timed) : "",
    h("div.stages", rows.map(([name, seconds]) => [
      h("span.clip", { title: name }, name.replace(/^ops\[\d+\] /, "")),
      bar(seconds / total, name === stream.verdict.stage ? "warn" : ""),
      h("span.amount", percent(seconds / total)),
    ])),
  );
}

function trainers(stream) {
  const rows = [...stream.trainers].sort((a, b) => a.rank - b.rank).map((trainer) => [
    trainer.peer,
    `${trainer.rank} of ${trainer.world_size}`,
    trainer.step == null && !trainer.sent ? "–" : count(trainer.step ?? trainer.sent.step),
    trainer.sent && stream.samples ? gauge(trainer.sent.offset / stream.samples, `epoch ${trainer.sent.epoch}`) : "–",
    trainer.wait_ratio == null ? "not told" : gauge(trainer.wait_ratio, percent(trainer.wait_ratio), "warn"),
  ]);
  return h("div.trainers", table(["Trainer", "Rank", "Step", "Sent so far", "Waits for data"], rows));
}

const gauge = (share, text, kind) => h("div.gauge", bar(share, kind), text);

function badSamples(stream) {
  const shown = stream.bad.length < stream.bad_samples ? `, ${stream.bad.length} of them shown` : "";
  const rows = stream.bad.map((bad) => [String(bad.id), h("code", bad.file ?? ""), h("span.wrap", bad.message)]);
  return h("details.bad", h("summary", plural(stream.bad_samples, "bad sample"), shown), table(["Id", "File", "Error"], rows));
}

function replicas({ replicas }) {
  if (!replicas) return null;
  const rows = replicas.map((replica) => [
    h("code", replica.url ?? "–"),
    replica.node ?? "–",
    h(`span.badge.${replica.problem ? "warn" : "good"}`, replica.problem ? "Away" : "Serving"),
    replica.problem ? h("span.wrap", replica.problem) : gauge(replica.busy_ratio, `${number(replica.samples_per_second)} samples/s`),
  ]);
  return h("section.card", h("header", h("h2", "Replicas")), table(["Address", "Node", "State", "Load"], rows));
}

function workers(all) {
  const tile = (worker) =>
    h(
      "div.worker",
      h("span.clip", { title: worker.role }, worker.role),
      h("span.amount", percent(worker.cpu)),
      bar(worker.cpu),
      h("span.note", `pid ${worker.pid} · ${bytes(worker.bytes)}`),
    );
  return h("section.card", h("header", h("h2", "Workers"), h("span.note", "CPU and own memory")), h("div.workers", all.map(tile)));
}
