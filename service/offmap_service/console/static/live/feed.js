// Polling the service.

const POLL_MILLISECONDS = 1000;
// A large fleet costs the service more to describe, so it is asked less often.
const POLL_MILLISECONDS_PER_AGENT = 1;
const SLOWEST_POLL_MILLISECONDS = 5000;

let wake = () => {};
let wanted = false;

/** Polls again at once, such as after an operator has acted. */
export function refresh() {
  wanted = true;
  wake();
}

/** Calls `poll` for ever, one call at a time. It returns the number of agents. */
export async function follow(poll) {
  document.addEventListener("visibilitychange", () => wake());
  for (;;) {
    wanted = false;
    // A view's error must not end the polling.
    const agents = (await poll().catch(reportError)) ?? 0;
    if (wanted) continue;
    const period = document.hidden ? Infinity : Math.max(POLL_MILLISECONDS, POLL_MILLISECONDS_PER_AGENT * agents);
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, Math.min(period, SLOWEST_POLL_MILLISECONDS));
    });
  }
}

/**
 * A function of a key, such as the halts' revision, that calls `load` when the key has changed or the last load
 * has failed. Loads never overlap, so an old answer cannot replace a newer one.
 */
export function loader({ load, onanswer, onerror }) {
  let [wantedKey, loadedKey, busy] = [null, null, false];
  return async (key) => {
    wantedKey = key;
    if (busy) return;
    busy = true;
    try {
      while (loadedKey !== wantedKey) {
        const askedKey = wantedKey;
        const { answer, error } = await load().then(
          (answer) => ({ answer }),
          (error) => ({ error }),
        );
        loadedKey = error ? null : askedKey;
        if (!error) onanswer(answer);
        else if (askedKey === wantedKey) return onerror(error);
      }
    } finally {
      busy = false;
    }
  };
}
