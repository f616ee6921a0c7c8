// Requests to the review server. The token is the fragment of the page's address.

// A browser opens six connections to a host. Slow mask requests must leave some for photos and decisions.
const MAX_CONCURRENT_OVERLAYS = 2;

async function sendRequest(path, options = {}) {
  const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("the server has stopped; run `webseg review` again, and open its new address");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(body.error), { status: response.status });
}

export async function fetchProgress() {
  return (await sendRequest("progress")).json();
}

export async function fetchPage(view, classIndex, pageIndex) {
  const query = new URLSearchParams({ view, page: pageIndex });
  if (classIndex !== null) query.set("class", classIndex);
  return (await sendRequest(`images?${query}`)).json();
}

export async function postDecision(imageId, change) {
  const options = { method: "POST", body: JSON.stringify(change) };
  return (await sendRequest(`images/${imageId}/decision`, options)).json();
}

/** Returns the JPEG, and for an overlay the indices of the classes in its mask. */
export async function fetchPicture(imageId, layer, size) {
  const response = await sendRequest(`images/${imageId}/${layer}/${size}`);
  return { blob: await response.blob(), classIndices: JSON.parse(response.headers.get("X-Mask-Classes")) };
}

const overlayTasks = [];
let runningTaskCount = 0;

/** Runs the async function `task` when a connection is free. An urgent task precedes the waiting ones. */
export function scheduleOverlayTask(task, isUrgent) {
  overlayTasks[isUrgent ? "unshift" : "push"](task);
  runOverlayTasks();
}

async function runOverlayTasks() {
  if (runningTaskCount === MAX_CONCURRENT_OVERLAYS) return;
  runningTaskCount += 1;
  while (overlayTasks.length) await overlayTasks.shift()();
  runningTaskCount -= 1;
}
