// Numbers and times as people read them. A missing value is a dash.

const formatter = (options) => {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? "–" : format(value));
};

export const count = formatter({ maximumFractionDigits: 0 });
export const figure = formatter({
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
export const percent = (share) => `${Math.floor(100 * share)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

const UNITS = ["B", "kB", "MB", "GB", "TB", "PB", "EB"];

/** Both in the budget's unit, which is decimal, as on the command line. */
export function memory(used, budget) {
  const power = Math.floor(Math.log10(budget || 1) / 3);
  const decimals = power && (budget < 10 * 1000 ** power ? 2 : 1);
  const scaled = (bytes) => (bytes == null ? "–" : (bytes / 1000 ** power).toFixed(decimals));
  return `${scaled(used)} / ${scaled(budget)} ${UNITS[power]}`;
}

const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** The time of day, after the date if that is not today. */
export function moment(stamp) {
  const date = new Date(stamp);
  const today = date.toDateString() === new Date().toDateString();
  return today ? TIME.format(date) : `${DAY.format(date)} ${TIME.format(date)}`;
}
