// Chooses among the sizes of frame that the server takes. A size is named by its shorter side.

const USABLE_LOAD = 0.7;
const LEAST_DEFAULT = 360;

const shorter = (size) => Math.min(...size);

export const sizeNames = (sizes) => [...new Set(sizes.map(shorter))].sort((a, b) => a - b);

/** The largest that the server should keep up with, judged by what its first size costs. */
export function defaultSize({ sizes, video_load }) {
  const names = sizeNames(sizes);
  const fits = (name) => name <= LEAST_DEFAULT || video_load * (name / shorter(sizes[0])) ** 2 <= USABLE_LOAD;
  return names.findLast(fits) ?? names[0];
}

/** The nearest in shape to the video, and of those the largest that is within it and the limit. */
export function sizeFor({ videoWidth, videoHeight }, sizes, limit) {
  const most = Math.max(Math.min(limit, videoWidth, videoHeight), sizeNames(sizes)[0]);
  const unlikeness = ([width, height]) => Math.abs(Math.log((width / height) * (videoHeight / videoWidth))).toFixed(2);
  const allowed = sizes.filter((size) => shorter(size) <= most);
  return allowed.toSorted((a, b) => unlikeness(a) - unlikeness(b) || shorter(b) - shorter(a))[0];
}
