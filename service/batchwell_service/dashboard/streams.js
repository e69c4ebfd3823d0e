// The overview: the service in figures, each stream with its verdict, and the workers.

import { badSamples } from "./bad_samples.js";
import { chart } from "./chart.js";
import { contents } from "./contents.js";
import { bar, h, link, table } from "./dom.js";
import { bytes, capitalized, count, duration, number, percent, plural, positionOf, sum } from "./format.js";
import { CHANGES } from "./marks.js";
import { progressCard } from "./progress.js";
import { jobCard, jobsWithCards, troubleBox, verdictBadge, verdictText } from "./verdicts.js";

const STAGES_SHOWN = 7;

/** Streams in trouble come first, and those that nobody reads come last. */
const rankOf = (stream) => (stream.trouble ? 0 : stream.verdict.cause === "idle" && !stream.trainers.length ? 2 : 1);

export function overview(status) {
  return [
    figures(status),
    status.reloading && progressCard("Reloading", "The streams keep serving as they were until this is done.", status.reloading),
    jobsWithCards(status).map(jobCard),
    [...status.streams].sort((a, b) => rankOf(a) - rankOf(b)).map((stream) => card(stream, status)),
    replicas(status),
    workers(status.workers),
  ];
}

function figures({ service, streams, graphs, trainers }) {
  const figure = (name, value, note) => h("div.card.figure", h("h3", name), h("strong", value), h("span.note", note));
  const [hits, lookups] = [sum(streams, (s) => s.cache_hits), sum(streams, (s) => s.cache_hits + s.cache_misses)];
  const [restarts, own] = [service["workers/restarts"], service["workers/private_bytes"] + service["service/private_bytes"]];
  return h(
    "section.figures",
    streams.length
      ? figure("Samples a second", number(sum(streams, (s) => s.samples_per_second)), `to ${plural(trainers, "trainer")}`)
      : figure("Requests a second", number(sum(graphs, (g) => g.load.requests_per_second)), `through ${plural(graphs.length, "graph")}`),
    figure("Workers busy", percent(service["workers/busy_ratio"]), `${count(service["workers/alive"])} alive, ${plural(restarts, "restart")}`),
    figure("Batch memory", bytes(service["memory/bytes"]), `of ${bytes(service["memory/limit_bytes"])}`),
    figure("Sample cache", bytes(service["cache/bytes"]), lookups ? `${percent(hits / lookups)} hits; room for ${bytes(service["cache/limit_bytes"])}` : "not in use"),
    figure("Service CPU", percent(service["service/cpu_ratio"]), `RAM with workers: ${bytes(own)}`),
  );
}

function card(stream, status) {
  const hasJobsVerdict = jobsWithCards(status).some((job) => job.verdict.text === stream.verdict.text);
  const epoch = stream.batch_size ? plural(stream.samples, "sample") : plural(stream.samples, "bucketed batch", "bucketed batches");
  const size = stream.samples ? epoch : "a generator";
  const isResting = ["idle", "stopped"].includes(stream.verdict.cause) && !stream.history.some(([, rate]) => rate);
  return h(
    "section.card.stream",
    { "data-key": stream.name },
    h(
      "header",
      h("h2", stream.name),
      verdictBadge(stream.verdict),
      h("span.note", size, ` · ${plural(stream.batches_served, "batch", "batches")} sent`),
      stream.samples && h("a.push", { href: batchesLink(stream) }, "Browse batches"),
    ),
    stream.trouble && troubleBox(stream.trouble),
    !isResting && [
      !stream.trouble && !hasJobsVerdict && verdictText(stream.verdict),
      h(
        "div.panels",
        panel("Throughput", `${number(stream.samples_per_second)} samples/s`, live(stream, 1, status, "samples/s")),
        panel("Batches ready", `${stream.queue_depth} of ${stream.queue_limit}`, live(stream, 2, status, "ready", stream.queue_limit)),
        stages(stream),
      ),
    ],
    contents(stream),
    stream.trainers.length > 0 && trainers(stream),
    badSamples(stream, status),
  );
}

/** With its trainers' world size, so that one rank's rows are not taken for a whole step. */
function batchesLink({ name, trainers }) {
  const ranks = Math.max(1, ...trainers.map((trainer) => trainer.world_size));
  return link("batches", { stream: name, ...(ranks > 1 && { world_size: ranks }) });
}

const panel = (title, value, body) => h("div.panel", h("h3", title, h("b", value)), body);

/** When trainers passed each of the stream's changes, and when the service was reloaded. */
function marksOf(stream, reloads) {
  const passed = stream.marks.map(({ time, kind, epoch, offset }) => {
    const phases = stream.changes.filter((each) => each.kind === "phase");
    const label = kind === "phase" ? `Phase ${phases.findIndex((each) => each.epoch === epoch && each.offset === offset) + 2}` : capitalized(CHANGES[kind]);
    return { time, label, detail: `${label}, from ${positionOf({ epoch, offset })}` };
  });
  const reloaded = reloads.map(({ time, streams }) => ({ time, label: "Reload", detail: `Reload: this stream was ${streams[stream.name] ?? "unchanged"}` }));
  return [...passed, ...reloaded];
}

function live(stream, column, { time, started, reloads }, unit, ceiling) {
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
    marks: marksOf(stream, reloads).map((mark) => ({ ...mark, x: Math.min(0, mark.time - end) })),
    tell: ({ x, y }) => `${number(y)} ${unit}, ${count(-x)} s ago`,
  });
}

function stages(stream) {
  const all = Object.entries(stream.stages).sort((a, b) => b[1] - a[1]);
  const total = sum(all, ([, seconds]) => seconds);
  if (!total) return panel("Time in a batch", "", h("p.note", "No batch has been timed yet."));
  const rows = all.slice(0, STAGES_SHOWN).filter(([, seconds]) => seconds >= total / 200);
  const others = all.slice(rows.length);
  const rest = sum(others, ([, seconds]) => seconds);
  if (rest >= total / 200) rows.push(others.length === 1 ? others[0] : [`${others.length} others`, rest]);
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
    waiting(trainer),
  ]);
  const cut = rows.length < stream.subscriptions && h("p.note", `Only ${count(rows.length)} of ${plural(stream.subscriptions, "trainer")} are listed.`);
  return h("div.trainers", table(["Trainer", "Rank", "Step", "Sent so far", "Waits for data"], rows), cut);
}

function waiting({ paused, wait_ratio: wait }) {
  if (paused) return h("span.note", "reads another stream");
  return wait == null ? "not told" : gauge(wait, percent(wait), "warn");
}

const gauge = (share, text, kind) => h("div.gauge", bar(share, kind), text);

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
