"""Self-contained HTML pages. Every value is escaped, and figures are embedded."""

import base64
import io
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from chirpsift.infer.results import svg

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render_template(package: str, template: str, **values: Any) -> str:
    """Render the file `template` of `package`. It may extend page.html, and embed figures with the `image` filter."""
    return _create_environment(package).get_template(template).render(values)


@cache
def _create_environment(package: str) -> jinja2.Environment:
    """It keeps the compiled templates."""
    loader = jinja2.FileSystemLoader([str(files(name)) for name in (package, "chirpsift.infer.results")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["image"] = _embed_figure
    return environment


def _embed_figure(figure: "svg.Figure | Figure", description: str) -> Markup:
    if isinstance(figure, svg.Figure):
        media_type, content = "svg+xml", figure.to_svg().encode()
    else:
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100, pil_kwargs={"compress_level": 3})
        media_type, content = "png", buffer.getvalue()
    template = Markup('<img alt="{}" src="data:image/{};base64,{}">')
    return template.format(description, media_type, base64.b64encode(content).decode())
