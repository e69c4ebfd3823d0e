// Building the page and bringing it up to date. Text only ever enters as a text node or an attribute's value.

const SVG = new Set(["svg", "path", "line", "rect", "g", "text", "title"]);
const HANDLERS = [
  "onclick", "onsubmit", "onchange", "oninput", "onkeydown", "onclose", "ontoggle", "onpointermove",
  "onpointerleave", "onpointerdown", "onpointerup", "onblur",
];

/** h("div.card.wide", {title: "…"}, ...children). Children may be nested lists, and false or null is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" ").trim());
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (HANDLERS.includes(name)) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

let lost = null; // a focused node that has left the page and may come back, as when the service starts again

/**
 * Make `old` like `fresh`, keeping the nodes that are still there, with their selection, focus and scroll position.
 * A node with another `data-key` is another node. The children of a node with `data-kept` are left alone.
 */
export function patch(old, fresh) {
  const isWaiting = document.activeElement === document.body && lost?.root === old && lost.hash === location.hash;
  const focused = isWaiting ? lost.node : document.activeElement;
  lost = null;
  update(old, fresh);
  if (focused.isConnected) {
    if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // it was moved
    return;
  }
  const successor = [...old.querySelectorAll(focused.localName)].find((node) => labelOf(node) === labelOf(focused));
  if (successor) successor.focus({ preventScroll: true });
  else lost = { node: focused, root: old, hash: location.hash };
}

const labelOf = (node) => node.getAttribute("name") ?? node.getAttribute("aria-label") ?? node.getAttribute("title") ?? node.textContent;

/** Later classes often show a state, so only the first tells what a node is. */
const identityOf = (node) => `${node.nodeName} ${node.classList?.[0] ?? ""} ${node.dataset?.key ?? ""}`;

function update(old, fresh) {
  if (old === fresh) return;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  if (!fresh.hasAttribute("data-kept")) updateChildren(old, [...fresh.childNodes]);
}

function updateChildren(parent, freshes) {
  const unused = new Map(); // by identity, the last first
  for (const child of [...parent.childNodes].reverse()) {
    const identity = identityOf(child);
    unused.get(identity)?.push(child) ?? unused.set(identity, [child]);
  }
  const olds = freshes.map((fresh) => unused.get(identityOf(fresh))?.pop());
  for (const child of [...unused.values()].flat()) child.remove();
  let next = parent.firstChild;
  freshes.forEach((fresh, at) => {
    const old = olds[at];
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? fresh, next);
    if (old) update(old, fresh);
  });
}

/** Asks app.js for a new drawing. */
export const redraw = () => dispatchEvent(new Event("redraw"));

export const link = (view, query) => `#${view}?${new URLSearchParams(query)}`;

export const empty = (title, ...text) => h("section.card.empty", h("h2", title), h("p", text));

/** An error's traceback, if it has one. */
export const wholeError = (text) => text.includes("\n") && h("details.traceback", h("summary", "The whole error"), h("pre.wrap", text));

export const bar = (share, kind = "") =>
  h("div.bar", h(`div.fill.${kind}`, { style: { width: `${(Math.min(1, share) * 100).toFixed(1)}%` } }));

export const table = (heads, rows) =>
  h(
    "div.scroll",
    h("table", h("thead", h("tr", heads.map((head) => h("th", head)))), h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", cell)))))),
  );
