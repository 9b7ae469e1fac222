"""The status page in one tab of a browser."""

from playwright.sync_api import expect

PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


class Tab:
    """Notes what the page asks for, and whatever it says on the console."""

    def __init__(self, browser, daemon, **options):
        self.daemon, self.page = daemon, browser.new_context(**options).new_page()
        self.complaints, self.requests = [], []
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(daemon.url)

    def __call__(self, selector, text=None):
        return self.page.locator(selector, has_text=text)

    def sign_in(self, token=None):
        self("#token").fill(token or self.daemon.token)
        self("#token").press("Enter")
        return self

    def say(self, text):
        self("#message").fill(text)
        self("#message").press("Enter")

    def forgive(self, *causes):
        """The browser itself logs each request that fails."""
        self.complaints[:] = [text for text in self.complaints if not any(cause in text for cause in causes)]

    def pixels(self, colour):
        """How many of the map's pixels have this colour of the theme."""
        return self("#map").evaluate(
            """(canvas, name) => {
                const hex = getComputedStyle(canvas).getPropertyValue(name).slice(1);
                const copy = new OffscreenCanvas(canvas.width, canvas.height || 1).getContext("2d");
                copy.drawImage(canvas, 0, 0);
                const { data } = copy.getImageData(0, 0, copy.canvas.width, copy.canvas.height);
                const wanted = parseInt(hex + "ff", 16), view = new DataView(data.buffer);
                return new Uint32Array(data.buffer).filter((_, n) => view.getUint32(4 * n) === wanted).length;
            }""",
            f"--{colour}",
        )

    def set_hidden(self, hidden):
        """A headless browser hides no tab by itself."""
        self.page.evaluate(
            """hidden => {
                Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    def fits(self):
        return self.page.evaluate(
            "[document.documentElement, ...document.querySelectorAll('.scroll')]"
            ".every(element => element.scrollWidth <= element.clientWidth)"
        )

    def worst_contrast(self):
        """WCAG's ratio, and the text that has it. Controls that are switched off do not count."""
        return self.page.evaluate(
            """() => {
                const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
                const paint = (colour, alpha) => {
                    Object.assign(pen, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
                    const linear = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
                        .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
                    return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
                };
                const lineage = (element) => (element ? [...lineage(element.parentElement), element] : []);
                const ownText = (element) => [...element.childNodes].map((node) => node.data ?? "").join("").trim();
                const rate = (element) => {
                    const styles = lineage(element).map((each) => getComputedStyle(each));
                    const behind = styles.map((style) => paint(style.backgroundColor, 1)).at(-1);
                    const text = paint(styles.at(-1).color, styles.reduce((all, style) => all * style.opacity, 1));
                    return [Math.max(text / behind, behind / text), ownText(element)];
                };
                return [...document.querySelectorAll("body *:not(:disabled, [aria-disabled=true])")]
                    .filter((element) => ownText(element) && element.checkVisibility())
                    .map(rate).sort(([a], [b]) => a - b)[0];
            }"""
        )
