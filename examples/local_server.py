"""Guard a local model over chat, responses and messages, plain and streamed, until the cap stops it.

    python examples/local_server.py http://127.0.0.1:8080 my-model

Any OpenAI-compatible server will do; pass `--apis chat` if that is all it speaks. At the end the ledger is
compared with the usage that the server itself reported.
"""

import argparse
import itertools
import tempfile
from decimal import Decimal

import anthropic
import openai

from budgetguard import BudgetExceeded, Guard

INPUT, OUTPUT = 1, 10  # dollars per million tokens
MESSAGES = [{"role": "user", "content": "Name three rivers."}]


def chat(client, model, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client.chat.completions.create(model=model, messages=MESSAGES, max_tokens=60, **options)
    usage = (list(reply)[-1] if stream else reply).usage
    return usage.prompt_tokens, usage.completion_tokens


def responses(client, model, stream):
    reply = client.responses.create(model=model, input=MESSAGES, max_output_tokens=60, stream=stream)
    usage = (list(reply)[-1].response if stream else reply).usage
    return usage.input_tokens, usage.output_tokens


def messages(client, model, stream):
    if stream:
        with client.messages.stream(model=model, messages=MESSAGES, max_tokens=60) as events:
            usage = events.get_final_message().usage
    else:
        usage = client.messages.create(model=model, messages=MESSAGES, max_tokens=60).usage
    return usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens


def main(url, model, apis, ledger):
    guard = Guard({"prices": {model: {"input": INPUT, "output": OUTPUT}}}, ledger=ledger)
    gpt = guard.wrap(openai.OpenAI(base_url=f"{url}/v1", api_key="unused"))
    claude = guard.wrap(anthropic.Anthropic(base_url=url, api_key="unused"))
    ways = {"chat": (chat, gpt), "responses": (responses, gpt), "messages": (messages, claude)}
    reported = Decimal(0)
    with guard.task("rivers", cap="$0.008") as job:
        try:
            for api, stream in itertools.cycle(itertools.product(apis, (False, True))):
                call, client = ways[api]
                read, written = call(client, model, stream)
                reported += Decimal(read * INPUT + written * OUTPUT) / 10**6
                print(f"{api:9} {'streamed' if stream else 'plain':8} {read} in, {written} out")
        except BudgetExceeded as refusal:
            print(refusal)
    spent = job.balance().spent
    guard.close()
    verdict = "equal" if spent == reported else "DIFFERENT"
    print(f"The server reported ${reported} and the ledger has ${spent}: {verdict}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--apis", nargs="+", default=["chat", "responses", "messages"])
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), ledger=f"{folder}/ledger.db")
