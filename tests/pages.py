"""Serves a page with the real command, and looks at it in a real browser."""

import re
import signal
from contextlib import contextmanager

from commands import DRAFTLINE, background, wait_until


@contextmanager
def monitoring(folder, *others, host="127.0.0.1", ending=signal.SIGTERM):
    """Yields the URL of a real monitor, which must say only where it is, and end cleanly."""
    command = [*DRAFTLINE, "monitor", *(run.path for run in (folder, *others)), "--port=0", f"--host={host}"]
    with background(command, log := folder.path.with_suffix(".log")) as monitor:
        wait_until(lambda: "Showing" in log.read_text(), monitor, log)
        yield re.search(r"http://\S+\d", log.read_text())[0]
        monitor.send_signal(ending)
        assert (monitor.wait(30), log.read_text().splitlines()[1:]) == (0, [])


# A canvas keeps no text, so each label is noted as it is drawn, with its box on the page.
NOTE_LABELS = """{
    const { clearRect, fillText } = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.clearRect = function (...area) {
        this.canvas.labels = [];
        clearRect.apply(this, area);
    };
    CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
        const [size, place] = [this.measureText(text), this.canvas.getBoundingClientRect()];
        const [left, right] = [-size.actualBoundingBoxLeft, size.actualBoundingBoxRight].map(d => place.x + x + d);
        const [top, bottom] = [-size.actualBoundingBoxAscent, size.actualBoundingBoxDescent].map(d => place.y + y + d);
        this.canvas.labels.push([text, { left, right, top, bottom, beside: this.textAlign === "right" }]);
        fillText.call(this, text, x, y);
    };
}"""


def labels_of(page, chart):
    return page.locator(f"{chart} canvas").evaluate_all("all => all.flatMap(canvas => canvas.labels)")


def pixels_of(page, chart, ink):
    """Counts a chart's pixels that have one of the page's colours."""
    return page.locator(f"{chart} canvas").evaluate(
        """(canvas, ink) => {
            const wanted = getComputedStyle(document.body).getPropertyValue(`--${ink}`).match(/\\w\\w/g);
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            const has = at => wanted.every((hex, channel) => Math.abs(data[at + channel] - parseInt(hex, 16)) < 4);
            return data.filter((_, at) => at % 4 === 0 && data[at + 3] > 128 && has(at)).length;
        }""",
        ink,
    )


@contextmanager
def opened(browser, url, **device):
    """A page that may raise no error, break no rule of its security policy, and ask nothing of any other address."""
    page, errors, asked = browser.new_page(**device), [], []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
    page.add_init_script(NOTE_LABELS)
    page.goto(url)
    yield page
    page.close()
    assert (errors, [other for other in asked if not other.startswith(url)]) == ([], [])
