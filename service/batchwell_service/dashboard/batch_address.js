// The address of the step that the Batches tab shows: reading it from the page's URL, and the form that changes it.

import { h, link, redraw } from "./dom.js";
import { count, plainNumber } from "./format.js";

const NUMBERS = ["step", "batch_size", "world_size", "rank", "seed"];
const KEYS = ["stream", ...NUMBERS, "epoch", "offset", "shuffle", "last", "fingerprint"];

function cleaned(entries) {
  const known = entries.filter(([name]) => KEYS.includes(name));
  const plain = known.map(([name, value]) => [name, NUMBERS.includes(name) ? plainNumber(value) : value]);
  return Object.fromEntries(plain.filter(([, value]) => value !== ""));
}

/**
 * Return what the URL states as `given`, and the same with the stream's defaults as `address`.
 * With an `offset`, that and the `epoch` name the batch, which may lie between two steps, as after a resume on other ranks.
 * Links keep only `given`, so that the defaults follow the service when it changes.
 */
export function addressOf(query, streams) {
  const given = { stream: streams[0].name, step: "0", ...cleaned([...query]) };
  const stream = streams.find(({ name }) => name === given.stream);
  const defaults = { ...(stream?.batch_size && { batch_size: String(stream.batch_size) }), ...(stream && { seed: stream.seed }) };
  return { stream, given, address: { ...defaults, world_size: "1", ...given } };
}

export function titleOf({ stream, step, epoch, offset }, address) {
  return "offset" in address ? `${stream}, epoch ${count(epoch)}, offset ${count(offset)}` : `${stream}, step ${count(step)}`;
}

export function addressForm(streams, { stream, given, address }, onShow) {
  const { epoch, offset, ...byStep } = given;
  function onsubmit(event) {
    event.preventDefault();
    const typed = [...new FormData(event.currentTarget)];
    const changed = typed.filter(([name, value]) => value !== (address[name] ?? ""));
    const kept = changed.some(([name]) => name === "step") ? byStep : given;
    const isSameStream = !changed.some(([name]) => name === "stream");
    const wanted = { step: "0", ...cleaned(isSameStream ? Object.entries({ ...kept, ...Object.fromEntries(changed) }) : typed.slice(0, 2)) };
    onShow();
    location.hash = link("batches", wanted);
    redraw();
  }
  const field = (name, title, placeholder) =>
    h("label", title, h("input", { name, value: address[name] ?? "", inputmode: "numeric", autocomplete: "off", placeholder }));
  const step = (by, text, title) =>
    h("a.button", { href: link("batches", { ...byStep, step: Math.max(0, +given.step + by || 0) }), title }, text);
  const names = [...new Set([...streams.map(({ name }) => name), given.stream])];
  const options = names.map((name) => h("option", { value: name, selected: name === given.stream }, name));
  const others = ["epoch", "offset", "shuffle", "last"].filter((name) => name in given).map((name) => h("span.badge.quiet", `${name}: ${given[name]}`));
  return h(
    "form.card.address",
    { onsubmit, "data-key": JSON.stringify(address) },
    h("label", "Stream", h("select", { name: "stream", onchange: (event) => event.currentTarget.form.requestSubmit() }, options)),
    field("step", "Step"),
    stream?.batch_size !== null && field("batch_size", "Batch size"),
    field("world_size", "Ranks"),
    field("rank", "Rank", "all"),
    field("seed", "Seed"),
    h("button", "Show"),
    others,
    h("span.push", step(-1, "←", "The step before"), " ", step(1, "→", "The next step")),
  );
}
