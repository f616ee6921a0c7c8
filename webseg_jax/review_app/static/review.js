// The review page. Text from the server is assigned only to `textContent` and `title`, so it is never markup.

import { fetchPage, fetchPicture, fetchProgress, postDecision, scheduleOverlayTask } from "./api.js";

const PROGRESS_INTERVAL_MS = 1000;
const MESSAGE_DURATION_MS = 2500;
const MAX_ZOOM = 8;

const findElement = (selector, root = document) => root.querySelector(selector);
const findButton = (command, root) => findElement(`[data-command=${command}]`, root);
const grid = findElement("#grid");
const viewer = findElement("#viewer");
const viewport = findElement("#viewport");

const state = {
  view: "training",
  classIndex: null, // null selects all classes, and 0 the images without tags.
  page: null, // The last response of `fetchPage`.
  selectedIndex: 0,
  zoom: 1,
  isPageUntouched: true, // Whether the page can be sorted without moving an image that the user works on.
  undoStack: [],
};
const getSelectedImage = () => state.page.images[state.selectedIndex];

// Commands run one at a time, so that each sees the result of the previous one, however fast the user types.
let lastTask = Promise.resolve();
function enqueueTask(task) {
  lastTask = lastTask.then(task).catch((error) => showMessage(error.message, true));
}

let messageTimer;
function showMessage(text, isError = false) {
  const message = findElement("#message");
  message.textContent = text[0].toUpperCase() + text.slice(1);
  message.classList.toggle("error", isError);
  message.togglePopover(false); // Showing it again puts it above an open dialog.
  message.togglePopover(true);
  clearTimeout(messageTimer);
  if (!isError) messageTimer = setTimeout(() => message.togglePopover(false), MESSAGE_DURATION_MS);
}

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

function createClassLabel({ name, colour }) {
  const swatch = createElement("i", { className: "swatch" });
  swatch.style.background = colour;
  return createElement("span", { className: "class-label", title: name }, swatch, name);
}

// Rendering

async function loadPage(pageIndex, selectedIndex = 0) {
  const page = await fetchPage(state.view, state.classIndex, pageIndex);
  Object.assign(state, { page, isPageUntouched: true });
  findElement("#title").textContent = page.title;
  renderNavigation();
  renderProgress(page);
  const template = findElement("#card-template").content.firstElementChild;
  const cards = page.images.map(() => template.cloneNode(true));
  for (const element of grid.querySelectorAll("img")) URL.revokeObjectURL(element.src);
  grid.replaceChildren(...cards);
  findElement("#empty").hidden = cards.length > 0;
  page.images.forEach((image, index) => renderImage(cards[index], image));
  const photoRequests = page.images.map((image, index) => loadPicture(cards[index], image, "photo"));
  state.photosLoaded = Promise.all(photoRequests).then(() =>
    page.images.forEach((image, index) => loadOverlay(cards[index], image, false)),
  );
  if (!cards.length) viewer.close();
  selectImage(Math.min(selectedIndex, cards.length - 1));
}

function renderNavigation() {
  const { classes, view_counts: viewCounts, page_index: pageIndex, page_count: pageCount } = state.page;
  for (const button of findElement("#views").children) {
    button.ariaPressed = button.dataset.view === state.view;
    findElement(".count", button).textContent = viewCounts[button.dataset.view].toLocaleString();
  }
  const createClassButton = (classIndex) => {
    const label = classIndex ? createClassLabel(classes[classIndex]) : classIndex === 0 ? "No class" : "All";
    const count = classIndex === null ? viewCounts[state.view] : classes[classIndex].count;
    const properties = {
      ariaPressed: classIndex === state.classIndex,
      onclick: () => enqueueTask(() => selectClass(classIndex)),
    };
    const countLabel = createElement("span", { className: "count" }, count.toLocaleString());
    return createElement("button", properties, label, countLabel);
  };
  findElement("#classes").replaceChildren(...listClassFilters().map(createClassButton));
  findElement("#pages").hidden = pageCount === 1;
  findElement("#page-number").textContent = `Page ${pageIndex + 1} of ${pageCount}`;
  findButton("previousPage").disabled = pageIndex === 0;
  findButton("nextPage").disabled = pageIndex === pageCount - 1;
}

const listClassFilters = () => [null, ...[...state.page.classes.keys()].slice(1), 0];
const isRanked = (progress) => progress.ranked_count === progress.image_count;

function renderProgress(progress) {
  const counts = `${progress.ranked_count.toLocaleString()} of ${progress.image_count.toLocaleString()}`;
  const order = isRanked(state.page) ? "Least certain first" : `Unsorted: ${counts} images are ranked`;
  findElement("#order").textContent = progress.error ? `No masks: ${progress.error}` : order;
  const hasNewModel = progress.model !== state.page.model;
  const button = findButton("reload");
  button.textContent = hasNewModel ? "Show the new run" : "Sort by certainty";
  button.hidden = !hasNewModel && isRanked(progress) === isRanked(state.page);
}

function getStatus(image) {
  if (!image.is_included) return image.decision.status === "dropped" ? "dropped" : "rejected";
  if (image.has_true_mask) return "true mask";
  if (image.decision.mask) return "accepted";
  if (image.decision.tags) return "retagged";
  return image.decision.status ?? "";
}

/** Fills the elements that a card and the viewer share. */
function renderImage(root, image) {
  root.dataset.status = findElement(".badge", root).textContent = getStatus(image);
  Object.assign(findElement(".name", root), { textContent: image.name, title: image.name });
  const hasCertainty = image.is_readable && image.certainty !== null;
  const certainty = hasCertainty ? `${Math.round(100 * image.certainty)}% certain` : "";
  findElement(".certainty", root).textContent = certainty;
  findElement(".reason", root).textContent = image.rejection_reason;
  findButton("accept", root).disabled = !image.can_label || Boolean(image.decision.mask);
  // A recipe may use a rejected image as a negative, so the viewer also offers to drop that.
  const canDrop = root === viewer ? image.can_change && getStatus(image) !== "dropped" : image.is_included;
  findButton("drop", root).hidden = !canDrop;
  Object.assign(findButton("restore", root), { hidden: image.is_included, disabled: !image.can_change });
  if (root === viewer) {
    findButton("reset", root).disabled = !Object.keys(image.decision).length;
    findElement("#tags").disabled = !image.can_label;
    for (const input of viewer.querySelectorAll("input")) input.checked = image.tags.includes(input.value);
  } else {
    findButton("editTags", root).disabled = !image.can_label;
    const labels = state.page.classes.filter(({ name }) => image.tags.includes(name)).map(createClassLabel);
    findElement(".tags", root).replaceChildren(...(labels.length ? labels : ["no class"]));
  }
}

function renderViewer() {
  const createCheckbox = (entry, index) => {
    const input = createElement("input", { type: "checkbox", value: entry.name });
    input.onchange = () => enqueueTask(() => toggleTag(index + 1));
    const shortcut = index < 9 ? createElement("kbd", {}, index + 1) : "";
    return createElement("label", {}, input, createClassLabel(entry), shortcut);
  };
  findElement("#tags div").replaceChildren(...state.page.classes.slice(1).map(createCheckbox));
  viewport.focus();
  setZoom(1);
  renderImage(viewer, getSelectedImage());
  loadPicture(viewer, getSelectedImage(), "photo");
  loadOverlay(viewer, getSelectedImage(), true);
}

/** Clears a layer of `root`, and returns the function that fills it unless a later call has superseded it. */
function preparePicture(root, image, layer) {
  const element = findElement(`.${layer}`, root);
  const requestId = (element.requestId = Symbol());
  const isCurrent = () => element.isConnected && element.requestId === requestId;
  URL.revokeObjectURL(element.src);
  element.removeAttribute("src");
  return async () => {
    if (!image.is_readable || !isCurrent()) return;
    try {
      const { blob, classIndices } = await fetchPicture(image.id, layer, root === viewer ? "large" : "small");
      if (!isCurrent()) return;
      element.src = URL.createObjectURL(blob);
      if (root === viewer && classIndices) markMaskClasses(classIndices);
    } catch (error) {
      if (isCurrent()) findElement(".reason", root).textContent ||= error.message;
    }
  };
}

const loadPicture = (root, image, layer) => preparePicture(root, image, layer)();
const loadOverlay = (root, image, isUrgent) =>
  scheduleOverlayTask(preparePicture(root, image, "overlay"), isUrgent);

function markMaskClasses(classIndices) {
  viewer
    .querySelectorAll("#tags label")
    .forEach((label, index) => label.classList.toggle("in-mask", classIndices.includes(index + 1)));
}

/** Scales the enlarged image, keeping the point (`x`, `y`) of the viewport in place. */
function setZoom(zoom, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const newZoom = Math.min(Math.max(zoom, 1), MAX_ZOOM);
  const ratio = newZoom / state.zoom;
  const scrollPosition = [(viewport.scrollLeft + x) * ratio - x, (viewport.scrollTop + y) * ratio - y];
  state.zoom = newZoom;
  viewport.style.setProperty("--zoom", newZoom);
  viewport.scrollTo(...scrollPosition);
}

// Selection

function selectImage(index) {
  state.selectedIndex = index;
  [...grid.children].forEach((card, cardIndex) => card.classList.toggle("selected", cardIndex === index));
  if (viewer.open) renderViewer();
  else grid.children[index]?.focus();
}

async function moveSelection(offset) {
  const index = state.selectedIndex + offset;
  const { images, page_index: pageIndex, page_count: pageCount } = state.page;
  if (index < 0 && pageIndex > 0) await loadPage(pageIndex - 1, Infinity);
  else if (index >= images.length && pageIndex < pageCount - 1) await loadPage(pageIndex + 1);
  else if (images[index]) selectImage(index);
}

function selectClass(classIndex) {
  state.classIndex = classIndex;
  return loadPage(0);
}

function moveClassSelection(offset) {
  const filters = listClassFilters();
  return selectClass(filters.at((filters.indexOf(state.classIndex) + offset) % filters.length));
}

// Decisions

/** Saves `change`, shows its result, and returns the image's new description. */
async function saveDecision(image, change) {
  let updated;
  try {
    updated = await postDecision(image.id, { ...change, model: state.page.model, expected: image.decision });
  } catch (error) {
    if (error.status === 409) await commands.reload();
    else if (viewer.open) renderImage(viewer, getSelectedImage()); // Reverts a checkbox.
    throw new Error(`not saved: ${error.message}`);
  }
  const countDecisions = ({ decision }) => Math.min(Object.keys(decision).length, 1);
  state.page.view_counts.decided += countDecisions(updated) - countDecisions(image);
  renderNavigation();
  const index = state.page.images.findIndex(({ id }) => id === image.id);
  if (index >= 0) {
    state.page.images[index] = updated;
    const roots = [grid.children[index], ...(viewer.open && index === state.selectedIndex ? [viewer] : [])];
    for (const root of roots) {
      renderImage(root, updated);
      if (!["drop", "restore"].includes(change.action)) loadOverlay(root, updated, true);
    }
  }
  return updated;
}

async function changeSelectedImage(change) {
  const image = getSelectedImage();
  if (!image) return;
  const updated = await saveDecision(image, change);
  state.undoStack.push({ updated, decision: image.decision });
  renderUndoButtons();
  showMessage(`saved: ${image.name}`);
}

async function undoLastChange() {
  if (!state.undoStack.length) return;
  const { updated, decision } = state.undoStack.pop();
  renderUndoButtons();
  await saveDecision(updated, { action: "replace", decision });
  showMessage(`undone: ${updated.name}`);
}

function renderUndoButtons() {
  for (const button of document.querySelectorAll("[data-command=undo]")) {
    button.disabled = !state.undoStack.length;
  }
}

function toggleTag(classIndex) {
  const { classes } = state.page;
  if (!viewer.open || classIndex >= classes.length) return;
  const isTagged = ({ name }, index) => getSelectedImage().tags.includes(name) !== (index === classIndex);
  return changeSelectedImage({ action: "retag", tags: classes.filter(isTagged).map(({ name }) => name) });
}

function acceptMask() {
  const roots = [grid.children[state.selectedIndex], viewer.open ? viewer : null];
  if (!roots.some((root) => root?.querySelector(".overlay[src]"))) {
    throw new Error("not saved: a mask can be accepted only after it is shown");
  }
  return changeSelectedImage({ action: "accept" });
}

// Commands

const countColumns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;

const commands = {
  accept: acceptMask,
  drop: () => changeSelectedImage({ action: "drop" }),
  restore: () => changeSelectedImage({ action: "restore" }),
  reset: () => changeSelectedImage({ action: "replace", decision: {} }),
  undo: undoLastChange,
  previousImage: () => moveSelection(-1),
  nextImage: () => moveSelection(1),
  previousRow: () => moveSelection(-countColumns()),
  nextRow: () => moveSelection(countColumns()),
  previousClass: () => moveClassSelection(-1),
  nextClass: () => moveClassSelection(1),
  previousPage: () => loadPage(state.page.page_index - 1),
  nextPage: () => loadPage(state.page.page_index + 1),
  reload: () => loadPage(state.page.page_index, Math.max(state.selectedIndex, 0)),
  zoomIn: () => setZoom(state.zoom * 2),
  zoomOut: () => setZoom(state.zoom / 2),
  closeViewer: () => viewer.close(),
  openViewer() {
    if (viewer.open || !getSelectedImage()) return;
    viewer.showModal();
    renderViewer();
  },
  editTags() {
    commands.openViewer();
    findElement("input", viewer)?.focus();
  },
  toggleMasks() {
    const areHidden = document.body.classList.toggle("masks-hidden");
    for (const button of document.querySelectorAll("[data-command=toggleMasks]")) {
      button.ariaPressed = !areHidden;
    }
  },
};

const COMMANDS_BY_KEY = {
  a: "accept",
  d: "drop",
  r: "restore",
  c: "reset",
  u: "undo",
  t: "editTags",
  m: "toggleMasks",
  enter: "openViewer",
  arrowleft: "previousImage",
  arrowright: "nextImage",
  arrowup: "previousRow",
  arrowdown: "nextRow",
  "[": "previousClass",
  "]": "nextClass",
  "+": "zoomIn",
  "=": "zoomIn",
  "-": "zoomOut",
};

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  const isButtonPress = key === "enter" && event.target.matches("button");
  const isViewerScroll = viewer.open && ["arrowup", "arrowdown"].includes(key);
  const command = /^[1-9]$/.test(key) ? () => toggleTag(Number(key)) : commands[COMMANDS_BY_KEY[key]];
  if (!command || !state.page || isShortcut || isButtonPress || isViewerScroll) return;
  event.preventDefault();
  state.isPageUntouched = false;
  enqueueTask(command);
});

document.addEventListener("click", ({ target }) => {
  const card = target.closest(".card");
  const { command, view } = target.closest("[data-command], [data-view]")?.dataset ?? {};
  state.isPageUntouched = false;
  enqueueTask(() => {
    if (card && !card.isConnected) return; // An earlier command has replaced the page.
    if (card) selectImage([...grid.children].indexOf(card));
    if (!view) return commands[command]?.();
    state.view = view;
    return loadPage(0);
  });
});

viewport.addEventListener("click", ({ clientX, clientY }) => {
  const { left, top } = viewport.getBoundingClientRect();
  setZoom(state.zoom < MAX_ZOOM ? state.zoom * 2 : 1, clientX - left, clientY - top);
});
viewer.addEventListener("close", () => viewer.open || selectImage(state.selectedIndex));
findElement("main").addEventListener("wheel", () => (state.isPageUntouched = false), { passive: true });
window.addEventListener("hashchange", () => location.reload());

async function pollProgress() {
  try {
    const progress = await fetchProgress();
    enqueueTask(() => {
      const canSort = isRanked(progress) && !isRanked(state.page) && state.isPageUntouched && !viewer.open;
      return canSort ? commands.reload() : renderProgress(progress);
    });
  } catch (error) {
    showMessage(error.message, true);
  }
  setTimeout(pollProgress, PROGRESS_INTERVAL_MS);
}

enqueueTask(async () => {
  await loadPage(0);
  state.photosLoaded.then(pollProgress);
});
