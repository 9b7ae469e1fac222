// A canvas cannot use CSS variables, so these read the colours of theme.css for it.

const SERIES = 10;
const dark = matchMedia("(prefers-color-scheme: dark)");

export const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
export const onThemeChange = (redraw) => dark.addEventListener("change", redraw);

/** The nth of the colours that tell workers, or benchmarks, apart. None is red, which means loss. */
export const series = (index) => `series-${index % SERIES}`;
export const variable = (name) => `var(--${name})`;

/** By name. The API lists workers in the order that they joined, so a new one changes nobody's colour. */
export const workerColours = (workers) => new Map(workers.map((worker, index) => [worker.name, series(index)]));
