// What holds a stream or a job back, and the error or the sample at which a stream has stopped or stalled.

import { bar, h, wholeError } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";

const CAUSES = {
  idle: ["Idle", "quiet"],
  unknown: ["Watching", "quiet"],
  trainer: ["Keeping up", "good"],
  op: ["Slow stage", "warn"],
  storage: ["Slow storage", "warn"],
  network: ["Slow network", "warn"],
  memory: ["Short of memory", "warn"],
  queue: ["Queue too short", "warn"],
  service: ["Service saturated", "warn"],
  stalled: ["Stalled", "down"],
  stopped: ["Stopped", "down"],
};

const causeOf = (verdict) => CAUSES[verdict.cause] ?? CAUSES.unknown;

export const verdictBadge = (verdict) => h(`span.badge.${causeOf(verdict)[1]}`, causeOf(verdict)[0]);

const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));

/** Backticks mark config keys, except in an error, where they may be part of a file's name. */
export function verdictText(verdict) {
  const [, tone] = causeOf(verdict);
  return h(`p.verdict.${tone}`, tone === "down" ? verdict.text : withCode(verdict.text));
}

export function troubleBox({ state, seconds, id, origin, file, reason, detail, position }) {
  const at = position ? `, at epoch ${position.epoch}, offset ${count(position.offset)}` : "";
  const time = duration(Math.max(1, seconds));
  const sample = id === null ? "a batch, outside any one sample," : "one sample";
  const fact = (name, value) => [h("dt", name), h("dd", value)];
  return h(
    "div.verdict.trouble.down",
    h("b", state === "stopped" ? `Stopped ${time} ago${at}.` : `A worker has been on ${sample} for ${time}.`),
    h(
      "dl",
      file && fact("File", h("code.wrap", file)),
      id !== null && fact("Sample", origin ? `id ${id} of ${origin}` : `id ${id}`),
      state === "stopped" ? fact("Reason", h("span.wrap", reason)) : fact("Next", withCode(reason)),
    ),
    wholeError(detail),
  );
}

/** A job that reads one stream has that stream's verdict, and needs no card. */
export const jobsWithCards = (status) => status.jobs.filter((job) => job.streams.length > 1);

export function jobCard(job) {
  const row = ({ name, wait_ratio: wait, paused }) => [
    h("span.clip", { title: name }, name, !paused && h("span.note", " · reading")),
    bar(wait, "warn"),
    h("span.amount", percent(wait)),
  ];
  return h(
    "section.card.job",
    { "data-key": job.id },
    h(
      "header",
      h("h2", job.name.replace(/^(the )?job /, (start) => start[0].toUpperCase() + start.slice(1))),
      verdictBadge(job.verdict),
      h("span.note", `${plural(job.trainers, "trainer")} on ${plural(job.streams.length, "stream")}`),
    ),
    verdictText(job.verdict),
    h("div.panel", h("h3", "Share of its time that it waits for each"), h("div.shares", job.streams.map(row))),
  );
}
