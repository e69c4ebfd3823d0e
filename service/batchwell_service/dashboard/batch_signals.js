// Signals as plots, and audio that plays.

import { getBlobUrl, reasonOf } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";

const HEIGHT = 1000;

const seconds = (samples, rate) => `${+(samples / rate).toFixed(3)} s`;

/** One shape for each run of points that are numbers, so that NaN leaves a gap. */
function outline({ lows, highs }, isLine) {
  const runs = [[]];
  lows.forEach((low, at) => (low === null ? runs.push([]) : runs.at(-1).push(at)));
  const points = (run, heights) => run.map((at) => `${at + 0.5},${HEIGHT - heights[at]}`).join(" ");
  const shape = (run) => `M${points(run, highs)}${isLine ? "h0" : ` ${points(run.toReversed(), lows)}z`}`;
  return runs.filter((run) => run.length).map(shape).join("");
}

function channelPlot(view, channel, at) {
  const [width, number] = [channel.lows.length || 1, view.start + at];
  const padding = [[0, view.real[0]], [view.real[1], view.length]].filter(([start, stop]) => stop > start);
  const shade = ([start, stop]) =>
    h("rect.padded", { x: (start / view.length) * width, width: ((stop - start) / view.length) * width, y: 0, height: HEIGHT });
  const isLine = view.length === width; // otherwise a point is the range of several values
  return h(
    "div.channel",
    h(
      "svg.signal",
      { viewBox: `0 -20 ${width} ${HEIGHT + 40}`, preserveAspectRatio: "none", role: "img", "aria-label": `${view.name}, channel ${number}` },
      padding.map(shade),
      h(`path.trace.${isLine ? "" : "filled"}`, { d: outline(channel, isLine) }),
    ),
    h(
      "span.note.wrap",
      view.total > 1 && `channel ${number}: `,
      channel.min !== null && `${channel.min} to ${channel.max} `,
      channel.not_finite > 0 && h("span.badge.warn", `${count(channel.not_finite)} NaN or infinite`),
    ),
  );
}

const urls = new Map(); // of each player's sound

/** Fetch the sound only when it is wanted, since that builds the batch again. */
async function play(event, view, path) {
  const [button, box] = [event.currentTarget, event.currentTarget.parentElement];
  if (button.ariaBusy) return;
  [button.ariaBusy, button.textContent] = ["true", "Loading…"];
  for (const [player, url] of urls) if (!player.isConnected) URL.revokeObjectURL(url), urls.delete(player);
  try {
    const url = await getBlobUrl(path);
    const player = h("audio", { controls: "", src: url, "aria-label": view.name });
    player.onplay = () => [...urls.keys()].forEach((other) => other === player || other.pause());
    urls.set(player, url);
    box.replaceChildren(player);
    player.focus({ preventScroll: true });
    if (player.isConnected) player.play().catch(() => {}); // a browser may want another click, on the player itself
  } catch (error) {
    [button.ariaBusy, button.textContent] = [null, "▶ Play"];
    box.replaceChildren(button, h("span.error.wrap", { role: "alert" }, reasonOf(error)));
  }
}

/** Long audio is played in parts, each with a button of its own. */
function players(view, pathOf) {
  const length = view.real[1] - view.real[0];
  return Array.from({ length: view.playable ? Math.ceil(length / view.playable) : 0 }, (_, at) => {
    const start = at * view.playable;
    const onclick = (event) => play(event, view, pathOf({ part: "sound", start }));
    return h("div.player", h("button.minor", { onclick }, length > view.playable ? `▶ Play from ${seconds(start, view.rate)}` : "▶ Play"));
  });
}

function facts({ rate, length, real, total, axis }) {
  const own = real[1] - real[0];
  const size = (samples) => (rate ? seconds(samples, rate) : plural(samples, "value"));
  const along = !rate && total > 1 ? ` along axis ${axis}` : "";
  return `${size(own)}${rate ? ` at ${count(rate)} Hz` : along}${own < length ? `, padded to ${size(length)}` : ""}`;
}

export const signal = (view, pathOf) =>
  h("div.signals", view.channels.map((channel, at) => channelPlot(view, channel, at)), h("div.under", players(view, pathOf), h("span.note", facts(view))));
