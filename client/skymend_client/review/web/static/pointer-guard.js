// A decision shows the next item at once, so the second half of a double-click would decide on an unseen item.

const REPEAT_INTERVAL_MS = 450;
const REPEAT_DISTANCE_PX = 20;
const DRAG_DISTANCE_PX = 10;
const REPEATABLE_TARGETS = "[data-repeatable], .map, input, .editing:not(.outlining)";

const getDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

/** Swallow a click or a tap that repeats the previous one, whichever element is under the pointer by then. */
export function ignoreDoubleClicks() {
  let press = null;
  let lastTap = null;
  let isRepeat = false;
  const stopEvent = (event) => {
    event.stopImmediatePropagation();
    event.preventDefault();
  };
  const handlers = {
    pointerdown(event) {
      isRepeat =
        event.isPrimary &&
        lastTap !== null &&
        event.timeStamp - lastTap.timeStamp < REPEAT_INTERVAL_MS &&
        getDistance(event, lastTap) < REPEAT_DISTANCE_PX &&
        !event.target.matches("input");
      if (isRepeat) return stopEvent(event);
      press = event.isPrimary && !event.target.closest(REPEATABLE_TARGETS) ? event : null;
    },
    pointerup(event) {
      if (!isRepeat) lastTap = press && getDistance(event, press) < DRAG_DISTANCE_PX ? event : null;
    },
    click(event) {
      // `detail` follows the system's double-click interval, and is 0 for a key.
      if (event.detail && (isRepeat || (event.detail > 1 && press))) stopEvent(event);
    },
    keydown() {
      lastTap = null;
    },
  };
  for (const [eventType, handler] of Object.entries(handlers)) addEventListener(eventType, handler, true);
}
