// What the Batches tab asks the service. Each request builds a batch, so only a few are open at a time.

import { getJson, reasonOf, SLOW, streamPath } from "./api.js";
import { redraw } from "./dom.js";

const AT_ONCE = 2;
const RETRY_AFTER = 2000;
const MOST_UNUSED = 8; // answers that are kept for going back

let version = null;
let drawing = 0;
let serial = 0;
let open = 0;
const answers = new Map(); // by path, the least recently used first

/** `what` has the parameters of format=view. */
export function viewPath({ stream, step, ...address }, what) {
  const query = new URLSearchParams({ ...address, format: "view", ...what });
  const route = "offset" in address ? "batch" : `batches/${encodeURIComponent(step)}`;
  return `${streamPath(stream)}/${route}?${query}`;
}

export const forgetAnswers = () => answers.clear();

/** Call before each drawing. Answers are asked for again once `current` differs, as after a restart or a reload. */
export function beginDrawing(current) {
  if (version !== current) forgetAnswers();
  version = current;
  const unused = [...answers].filter(([, answer]) => answer.drawing < drawing);
  for (const [path] of unused.slice(0, -MOST_UNUSED)) answers.delete(path);
  drawing += 1;
}

/**
 * Return `{value}`, `{error}`, or neither while the answer is awaited. `key` differs between any two answers.
 * A request starts only while it is still being asked for, so steps that the user has skipped are never built.
 */
export function ask(path) {
  let answer = answers.get(path);
  if (!answer || answer.retryAt < Date.now()) answer = { key: ++serial, error: answer?.error };
  answers.delete(path);
  answers.set(path, answer);
  answer.drawing = drawing;
  if (!answer.isStarted && open < AT_ONCE) load(path, answer);
  return answer;
}

async function load(path, answer) {
  answer.isStarted = true;
  open += 1;
  try {
    Object.assign(answer, { value: await getJson(path, SLOW), error: null });
  } catch (error) {
    const isTransient = error.name !== "TimeoutError" && [undefined, 401, 429, 502, 503, 504].includes(error.status);
    answer.error = { status: error.status, message: reasonOf(error), isTransient };
    if (isTransient) answer.retryAt = Date.now() + RETRY_AFTER;
  }
  open -= 1;
  redraw();
}
