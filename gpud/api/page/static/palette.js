// A canvas cannot use CSS variables, so these read the colours of theme.css for it.

const SERIES = 10;
const dark = matchMedia("(prefers-color-scheme: dark)");

export const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
export const onThemeChange = (redraw) => dark.addEventListener("change", redraw);

/** The nth of the colours that tell workers, or benchmarks, apart. None is red, which means loss. */
export const series = (index) => `series-${index % SERIES}`;
export const variable = (name) => `var(--${name})`;

let coloursById = new Map();

/** By name. A worker keeps its colour whoever comes or goes. Its id picks it, or else the next free one. */
export function workerColours(workers) {
  coloursById = new Map(workers.map(({ id }) => [id, coloursById.get(id)]));
  const taken = new Set(coloursById.values());
  for (const { id } of workers.filter(({ id }) => !coloursById.get(id))) {
    const choices = Array.from({ length: SERIES }, (_, step) => series(id - 1 + SERIES + step));
    coloursById.set(id, choices.find((colour) => !taken.has(colour)) ?? choices[0]);
    taken.add(coloursById.get(id));
  }
  return new Map(workers.map(({ id, name }) => [name, coloursById.get(id)]));
}
