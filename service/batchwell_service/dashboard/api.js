// Asking the service. Paths are relative, so that the page works behind a proxy's prefix.

const TOKEN = `batchwell-token:${location.pathname}`;
const TIMEOUT = 5000;
export const SLOW = 300_000; // the timeout of a request that builds a batch, or reads a long run or list

export class Refusal extends Error {
  constructor(status, message, body) {
    super(message);
    this.status = status;
    this.body = body;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim().replace(/[^ -~]/g, "?"));

export async function get(path, timeout = TIMEOUT) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(timeout) });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `It answered with status ${response.status}.`, body);
}

export const getJson = async (path, timeout) => (await get(path, timeout)).json();

/** A link or an image cannot send the token, so it gets a blob's URL. The caller revokes it. */
export const getBlobUrl = async (path) => URL.createObjectURL(await (await get(path, SLOW)).blob());

export const streamPath = (name) => `v1/streams/${encodeURIComponent(name)}`;

/** What to tell the user about a request that has failed. */
export const reasonOf = (error) => (error.status ? error.message : "The service did not answer.");
