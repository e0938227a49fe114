// The part of the URL after "#", which names a tensor and says how it is viewed.

const PAUSE_MILLISECONDS = 100; // Browsers ignore a page that changes its address too often.

export const linkTo = (parameters) => `#${new URLSearchParams(parameters)}`;
export const addressed = () => new URLSearchParams(location.hash.slice(1));

/** Keeps the address true to the view until the signal aborts. */
export function showAddress(view, signal) {
  let written = location.hash;
  let pause;
  function write() {
    const wanted = linkTo(view.parameters());
    // If the user has gone to another address, this view is about to end.
    if (pause || signal.aborted || location.hash !== written || wanted === written) return;
    history.replaceState(null, "", wanted);
    written = location.hash;
    pause = setTimeout(() => {
      pause = undefined;
      write();
    }, PAUSE_MILLISECONDS);
  }
  view.addEventListener("change", write, { signal });
  write();
}
