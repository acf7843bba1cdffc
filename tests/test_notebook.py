"""Results in a real notebook."""

import nbclient
import pytest
from nbformat import v4

import posterity as po

RESULTS = {  # and whether each has a figure
    "po.compare('riverswim', ['psrl'], steps=100, runs=3)": True,
    "po.solve(po.riverswim())": True,
    "po.evaluate(po.riverswim(), [0] * 6)": False,
    "po.solve(po.coordination())": False,
    "po.play(po.coordination(), steps=20)": False,
    "po.fit(log, po.Discounted(0.9), draws=0)": False,
    "po.effects(log)": False,
    "po.infer(po.Posterior(2, 2, rewards=po.Beta(), reward_range=(0, 1)), po.Horizon(2))": False,
}
BAR = """
import time
from posterity._core.work import tracked_job
with tracked_job("Counting", 2, None) as job:
    time.sleep(0.3)
    job.run(lambda _: job.report(1), 1, 1)
"""


class Client(nbclient.NotebookClient):
    updates = ()

    def process_message(self, message, *arguments):
        if message["msg_type"] == "update_display_data":
            self.updates += (message["content"]["data"].get("text/html"),)
        return super().process_message(message, *arguments)


@pytest.mark.slow
def test_results_show_as_tables_and_figures_and_long_work_has_a_bar():
    cells = ["import posterity as po; log = po.example_log()", *RESULTS, BAR]
    client = Client(v4.new_notebook(cells=[v4.new_code_cell(code) for code in cells]))
    _, *results, bar = client.execute().cells
    for cell, has_figure in zip(results, RESULTS.values(), strict=True):
        shown = cell.outputs[-1].data["text/html"]
        assert "table" in shown, cell.source
        assert not has_figure or "image/png" in shown, cell.source
    assert client.updates[-2:] == ('Counting <progress value="0.500"></progress>', None)
    assert [output.output_type for output in bar.outputs] == ["display_data"]


def test_labels_stay_text():
    model = po.MDP([[[1.0]]], [[1.0]], states=["<script>"], actions=["<b>$x$"])
    shown = po.solve(model, po.Horizon(2))._repr_html_()
    assert "&lt;script&gt;" in shown
    assert "<script>" not in shown
    assert "<b>" not in shown


def test_a_batch_falls_back_to_its_text():
    batch = po.MDP([[[[1.0]]]] * 2, [[1.0]])
    assert po.solve(batch, po.Horizon(2))._repr_html_() is None
