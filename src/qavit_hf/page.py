"""A Gradio page: drop in an image, ask, and see the answer and its heat map with the question on and off."""

from typing import Any

from qavit_hf.explain import explain_answers
from qavit_hf.explain.explaining import check_explainable
from qavit_hf.images import load_image

MAX_UPLOAD_BYTES = 20 * 2**20
# Enough for a phone's photo. A small file can unpack to far more.
MAX_PIXELS = 64_000_000

_INTRODUCTION = """\
# Question-aware vision
The vision tower reads your question too. With the question *off*, only the language model does. The heat maps are
Grad-CAM at the tower's last layer: bright patches count most for the answer.
"""


def import_gradio() -> Any:
    """Gradio, or an `ImportError` that says how to install it."""
    try:
        import gradio
    except ModuleNotFoundError as error:
        raise ImportError(
            f'The page needs Gradio ({error}). In your clone of qavit-hf, run: pip install ".[page]"'
        ) from error
    return gradio


def build_page(model: Any, processor: Any, **generate_kwargs: Any) -> Any:
    """The page, as `gradio.Blocks`. It answers one request at a time, and deletes pictures after an hour."""
    gr = import_gradio()
    check_explainable(model, processor)

    def ask(file: str | None, question: str | None, long: bool) -> list[Any]:
        try:
            if file is None:
                raise ValueError("Add an image first.")
            # Read from bytes, the file goes unnamed in an error, and so does the server's folder.
            with open(file, "rb") as upload:
                image = load_image(upload.read(), max_pixels=MAX_PIXELS)
            found = explain_answers(model, processor, image, [question or ""], brief=not long, **generate_kwargs)
        except (ValueError, OSError, FloatingPointError) as error:
            # Gradio's own error box would render as HTML the text that a message quotes.
            text = "The upload is gone. Add the image again." if isinstance(error, OSError) else str(error)
            return [gr.Textbox(text, visible=True), *[None] * 7]
        (on,) = found.answers
        shown = [gr.Textbox(found.note, visible=bool(found.note))]
        for maps in (on, on.question_off or on):
            shown += [maps.answer, f"{maps.score:.3g}", found.overlay(maps.grad_cam["last"])]
        return [*shown, found.figure()]

    def picture(label: str, **options: Any) -> Any:
        return gr.Image(label=label, format="png", interactive=False, buttons=["download", "fullscreen"], **options)

    with gr.Blocks(title="Question-aware vision", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        gr.Markdown(_INTRODUCTION)
        results = []
        with gr.Row():
            with gr.Column():
                label = f"Image, up to {MAX_UPLOAD_BYTES // 2**20} MB"
                image = gr.Image(label=label, type="filepath", sources=["upload", "clipboard"], height=300, buttons=[])
                # Gradio would decode the upload before `load_image` has checked it, and drop its transparency.
                image.preprocess = lambda upload: None if upload is None else upload.path
                question = gr.Textbox(label="Question", placeholder="What does the sign say?", max_lines=1)
                long = gr.Checkbox(label="Answer in full sentences")
                button = gr.Button("Ask", variant="primary")
                note = gr.Textbox(label="Note", interactive=False, visible=False, lines=2)
            for state in ("on", "off"):
                with gr.Column():
                    heat_map = picture(f"Question {state}", height=392)
                    with gr.Row():
                        answer = gr.Textbox(
                            label=f"Answer, question {state}", interactive=False, scale=2, min_width=120
                        )
                        score = gr.Textbox(label=f"Score, {state}", interactive=False, min_width=80)
                    results += [answer, score, heat_map]
        figure = picture("Every stage", show_label=False)
        gr.on([button.click, question.submit], ask, [image, question, long], [note, *results, figure], api_name="ask")
    return page.queue(max_size=16, default_concurrency_limit=1)


def serve(page: Any, *, host: str = "127.0.0.1", port: int | None = None, open_browser: bool = False) -> str:
    """Start serving in the background, and return the address. `page.block_thread()` waits; `page.close()` stops.

    The page has no login: give a `host` other than loopback only behind one, or in a Space.
    """
    # Gradio takes what is left unsaid from the environment, where GRADIO_SHARE would open a public tunnel.
    _, address, _ = page.launch(
        server_name=host,
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        run_history=False,
        max_file_size=MAX_UPLOAD_BYTES,
        footer_links=[],
        inbrowser=open_browser,
        prevent_thread_lock=True,
        quiet=True,
    )
    return address
