// The progress of a start or a reload, which may have to measure all of the data first.

import { bar, h } from "./dom.js";
import { capitalized, count, duration, percent } from "./format.js";

export function progressCard(title, note, progress) {
  const took = progress && `${duration(Math.max(1, progress.seconds))} so far`;
  return h("section.card.progress", h("header", h("h2", title), h("span.note", took)), h("p.note", note), progress && tasks(progress));
}

function tasks({ what, share, count: done, seconds_left: left, finished }) {
  const past = (name, note) => h("li.split.note", h("span.clip", `✓ ${capitalized(name)}`), h("span", note));
  const amount = share === null ? (done ? count(done) : "") : percent(Math.floor(share * 100) / 100);
  const current =
    what && share !== 1
      ? h(
          "li.current",
          h("div.split", h("b.clip", capitalized(what)), h("span", amount, left !== null && `, about ${duration(Math.max(1, left))} left`)),
          share !== null && h("div", { role: "progressbar", "aria-label": what, "aria-valuenow": Math.floor(share * 100) }, bar(share)),
        )
      : [what && past(what, ""), h("li.current", h("b", "Opening the streams"))];
  return h("ol.tasks", finished.map((task) => past(task.what, duration(task.seconds))), current);
}
