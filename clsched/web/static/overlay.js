// The label tensor that lies over the picture.

import { getValues, selection, single } from "./api.js";

/** Whether it has the tensor's shape, apart from channels. While both grow, one may have more rows than the other. */
export function fits(labels, view) {
  const shape = view.axes.map(({ size }) => size);
  const own = labels.shape.length < shape.length && view.channelAxis >= 0 ? labels.shape.toSpliced(view.channelAxis, 0, 1) : labels.shape;
  const matches = (size, axis) => size === shape[axis] || (axis === view.channelAxis ? size === 1 : axis === 0 && view.grown);
  return own.length === shape.length && own.every(matches) && !labels.dtype.startsWith("complex");
}

/** The labels under some spans of the view's tensor, as if they had all of its axes. They are never averaged. */
export async function getLabels(view, spans, signal) {
  const { overlay: { tensor }, channelAxis } = view;
  if (!tensor) return undefined;
  const lacksChannels = tensor.shape.length < spans.length;
  const channel = lacksChannels ? [] : [single(Math.min(view.channel, tensor.shape[channelAxis] - 1))];
  const own = channelAxis < 0 ? spans : spans.toSpliced(channelAxis, 1, ...channel);
  const { shape, values } = await getValues(selection(tensor.name, own, view.isProjected ? "max" : "stride"), signal);
  return values.length ? { name: tensor.name, shape: lacksChannels ? shape.toSpliced(channelAxis, 0, 1) : shape, values } : undefined;
}
