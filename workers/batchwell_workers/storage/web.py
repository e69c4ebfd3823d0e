"""What fsspec's client must check of a web server's answers. Imported only for a web URL, since it needs aiohttp."""

import aiohttp


class WholePageResponse(aiohttp.ClientResponse):
    """Refuses an index page that was cut short. fsspec reads those pages with `text`, and nothing else."""

    async def text(self, encoding: str | None = None, errors: str = "strict") -> str:
        page = await super().text(encoding, errors)
        # aiohttp notices a cut where a length or chunks were promised. Otherwise only the page itself can show it.
        if "Content-Length" not in self.headers and "Transfer-Encoding" not in self.headers:
            lowered = page.lower()
            if not page or ("<html" in lowered and "</html>" not in lowered):
                raise ConnectionError("the index page has no stated length, and ended before its </html>")
        return page
