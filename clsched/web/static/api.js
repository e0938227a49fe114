// Requests to the server. The URLs are relative, so they carry the secret path.

const ARRAYS = {
  u1: Uint8Array, u2: Uint16Array, u4: Uint32Array, u8: BigUint64Array,
  i1: Int8Array, i2: Int16Array, i4: Int32Array, i8: BigInt64Array,
  f4: Float32Array, f8: Float64Array,
};

async function get(path, parameters, options) {
  const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, options).catch(() => {
    throw new Error("The web server cannot be reached.");
  });
  if (!response.ok) throw new Error((await response.text()).trim().replace(/^./, (first) => first.toUpperCase()));
  return response;
}

export async function getJson(path, parameters, signal) {
  return (await get(path, parameters, { signal })).json();
}

/** A selection's shape, and its values in C order. Planes would crowd everything else out of the browser's cache. */
export async function getValues(parameters, signal) {
  const file = await (await get("plane", parameters, { signal, cache: "no-store" })).arrayBuffer();
  const start = 10 + new DataView(file).getUint16(8, true);
  const header = new TextDecoder().decode(file.slice(10, start));
  const shape = (header.match(/'shape': \((.*)\)/)[1].match(/\d+/g) ?? []).map(Number);
  return { shape, values: new ARRAYS[header.match(/'descr': '.(\w+)'/)[1]](file, start) };
}

/** A span is the samples from `start` to `stop` along an axis, of which `factor` make one value. */
export function selection(name, spans, method) {
  const index = spans.map(({ start, stop }) => `${start}:${stop}`).join();
  return spans.length ? { name, index, downsample: spans.map(({ factor }) => factor).join(), method } : { name };
}

export const single = (at) => ({ start: at, stop: at + 1, factor: 1 });

/** Runs a step again and again until the signal aborts, resting while the tab is hidden. */
export async function poll(step, milliseconds, signal) {
  while (!signal?.aborted) {
    await step();
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
    if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Gives a function that asks for a step to be run. One run is in flight at a time, and one more follows it if any was
 * asked for meanwhile. So a dragged slider shows planes as fast as they come, and always ends on the right one.
 */
export function oneAtATime(step) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await step();
      }
    } finally {
      running = false;
    }
  };
}
