// Repeats a step while the page is being looked at. A hidden tab holds no connection and asks for nothing.

const REST_MS = 500;
const RETRY_MS = 3000;

/** Dispatches "outcome" after each step, with the error in `failure`, or null. */
export class Poll extends EventTarget {
  failure = null;
  #step;
  #run = null;
  #timer = 0;
  #wanted = false;

  /** `step(signal)` gives the seconds until the next one. */
  constructor(step) {
    super();
    this.#step = step;
  }

  start() {
    this.stop();
    this.#run = new AbortController();
    this.#turn(this.#run.signal);
  }

  stop() {
    this.#run?.abort();
    clearTimeout(this.#timer);
    this.#run = null;
    this.#timer = 0;
  }

  /** What is being fetched is no longer what is wanted. */
  restart() {
    if (this.#run) this.start();
  }

  /** There is news. A storm of it still causes only one step at a time, with a rest between. */
  wake() {
    if (this.#wanted) return;
    this.#wanted = true;
    if (this.#timer) this.#schedule(0);
  }

  async #turn(signal) {
    this.#timer = 0;
    this.#wanted = false;
    let delay = RETRY_MS;
    let failure = null;
    try {
      delay = 1000 * (await this.#step(signal));
    } catch (error) {
      failure = error;
    }
    if (signal.aborted) return;
    this.failure = failure;
    this.#schedule(this.#wanted && !failure ? 0 : delay);
    this.dispatchEvent(new Event("outcome"));
  }

  #schedule(delay) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#turn(this.#run.signal), Math.max(delay, REST_MS));
  }
}
