// Building the page and bringing it up to date. Text only ever enters as a text node or an attribute's value.

const SVG = new Set(["svg", "path", "line", "rect", "g", "text", "title"]);
const HANDLERS = ["onclick", "onsubmit", "onchange", "onpointermove", "onpointerleave"];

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

/** Make `old` like `fresh`, keeping what has not changed: a selection, the focus, a scroll position. */
export function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) return old.replaceWith(fresh);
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
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((child, at) => (olds[at] ? patch(olds[at], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

/** Asks app.js for a new drawing. */
export const redraw = () => dispatchEvent(new Event("redraw"));

export const link = (view, query) => `#${view}?${new URLSearchParams(query)}`;

export const empty = (title, ...text) => h("section.card.empty", h("h2", title), h("p", text));

export const bar = (share, kind = "") =>
  h("div.bar", h(`div.fill.${kind}`, { style: { width: `${(Math.min(1, share) * 100).toFixed(1)}%` } }));

export const table = (heads, rows) =>
  h(
    "div.scroll",
    h("table", h("thead", h("tr", heads.map((head) => h("th", head)))), h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", cell)))))),
  );
