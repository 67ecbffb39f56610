import html
import json
from html.parser import HTMLParser

from deep_forest_infer.analysis.change_detection import VolumeTimeSeries
from deep_forest_infer.report import page
from deep_forest_infer.report.charts import UNKNOWN_COLOR
from deep_forest_infer.report.comparison import write_comparison_page
from support.plots import MARKUP_NAME, add_lake, create_plot_volume


class PageParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.figures, self.text = [], [], ""

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.figures += [json.loads(value) for name, value in attributes if name == "data-figure"]

    def handle_data(self, data):
        self.text += data


def test_comparison_page_states_and_marks_unknown_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "get_plotlyjs", lambda: "")
    plot = create_plot_volume()
    series = VolumeTimeSeries.from_volumes({"dry": plot, "wet": add_lake(plot, 15)}, align=False)
    write_comparison_page(series, tmp_path / "page.html")

    parser = PageParser()
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    assert [round(item.known_fraction, 2) for item in series.observations] == [1, 0.25]
    assert "covers the 50 m² that are known in every flight, and excludes 150 m²" in parser.text
    assert "wet: Most of" in parser.text
    assert "dry: Most of" not in parser.text
    assert parser.figures[0]["data"][1]["colorscale"][0][1] == UNKNOWN_COLOR


def test_comparison_page_escapes_flight_names_in_html_and_json(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "get_plotlyjs", lambda: "")
    plot = create_plot_volume()
    series = VolumeTimeSeries.from_volumes({MARKUP_NAME: plot, "b": plot})
    write_comparison_page(series, tmp_path / "page.html")

    parser = PageParser()
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    assert (parser.tags.count("img"), parser.tags.count("script")) == (0, 2)
    assert f"From {MARKUP_NAME} to b" in parser.text
    # Plotly parses tags in its text, so the name is escaped within the JSON too.
    chart_title = parser.figures[0]["layout"]["title"]["text"]
    assert "<" not in chart_title
    assert html.unescape(chart_title) == f"{MARKUP_NAME}: canopy height (m)"
