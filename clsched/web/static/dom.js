// Small helpers for making elements and writing numbers. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Writing the same text again would undo the user's selection of it. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Clears a canvas, and gives a context that draws in CSS pixels at the screen's resolution. */
export function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

export const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

export function formatNumber(value, digits = 5) {
  return typeof value === "bigint" || Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(digits)));
}

export function formatSize(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${formatNumber(bytes / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const describe = ({ dtype, shape }) => `${dtype} ${shape.join("×")}`;
