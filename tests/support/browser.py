"""What the dashboard's tests share. The fixtures `browser` and `page` are in tests/integration/conftest.py."""

from playwright.sync_api import expect

ODD = "<img src=x onerror=alert(1)>&amp;"
LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "narrow": ("light", 340)}

expect.set_options(timeout=30_000)

# The visible texts whose contrast with what lies behind them is under 3 to 1, by WCAG's formula.
_FAINT_TEXTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colors) => {
    for (const color of colors) (canvas.fillStyle = color), canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : ["white"]);
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const nodes = [...document.body.querySelectorAll("*")].filter((node) => hasText(node) && node.checkVisibility());
  return nodes.slice(0, 600).filter((node) => {
    const [back, front] = [luminance(behind(node)), luminance([...behind(node), getComputedStyle(node).color])];
    return Math.max(back / front, front / back) < 3;
  }).map((node) => node.textContent.slice(0, 40));
}"""


def each_look(page):
    """Put the page in light, in dark and on a narrow screen, for one turn of a `for` each.

    After each turn, the page must fit the screen and all its text must be legible.
    """
    for name, (scheme, width) in LOOKS.items():
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        yield name
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        assert page.evaluate(_FAINT_TEXTS) == [], name
    page.set_viewport_size({"width": LOOKS["light"][1], "height": 800})
