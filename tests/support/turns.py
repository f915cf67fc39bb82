"""Turns and questions that the client tests share."""

# Each digit is a token and the reply may not end early, so the turn is still running when a test gets to it.
ENDLESS = {"grammar": "root ::= [0-9]{1900}", "max_tokens": 1500}
SHORT = {"max_tokens": 8, "temperature": 0}
CAPITAL = "What is the capital of France?"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def asked(text):
    return [{"role": "user", "text": text}]


def count_turns(daemon, outcome):
    with daemon.client() as client:
        return client.status()["scheduler"]["turns"].get(outcome, 0)


def is_running_a_turn(daemon):
    with daemon.client() as client:
        return client.status()["scheduler"]["running"] > 0
