from pathlib import Path

import nbformat
from nbclient import NotebookClient


class Client(NotebookClient):
    """Keeps the updates of displays, which later ones overwrite."""

    def process_message(self, message, *others):
        if message["msg_type"] == "update_display_data":
            self.updates.append(message["content"]["data"].get("text/html", ""))
        return super().process_message(message, *others)


def test_the_tour_runs_in_a_kernel_with_bars_tables_and_pictures(tmp_path):
    path = Path(__file__).parents[2] / "examples" / "tour.ipynb"
    client = Client(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": tmp_path}})
    client.updates = []
    outputs = [output for cell in client.execute().cells for output in cell.get("outputs", ())]
    shown = [output["data"] for output in outputs if output["output_type"] == "execute_result"]
    assert sum("image/png" in data for data in shown) == 7
    assert sum("<table>" in data.get("text/html", "") for data in shown) == 3
    assert any("<progress" in update for update in client.updates)
    assert client.updates[-1] == ""
