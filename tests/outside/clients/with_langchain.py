from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.exceptions import ContextOverflowError
from task import API, INSTRUCTIONS, MAX_TOKENS, MODEL, QUESTIONS, get_weather, report

provider, settings = {
    "chat": ("openai", {"reasoning_effort": "none", "stream_usage": True}),
    "responses": ("openai", {"reasoning": {"effort": "none"}, "use_responses_api": True}),
    "messages": ("anthropic", {"thinking": {"type": "disabled"}}),
}[API]
model = init_chat_model(MODEL, model_provider=provider, temperature=0, max_tokens=MAX_TOKENS, max_retries=0, **settings)
agent = create_agent(model, [get_weather], system_prompt=INSTRUCTIONS).with_config(recursion_limit=6)

first = agent.invoke({"messages": [("user", QUESTIONS[0])]})["messages"]
updates = agent.stream({"messages": [*first, ("user", QUESTIONS[1])]}, stream_mode=["messages", "values"])
second = [update for mode, update in updates if mode == "values"][-1]["messages"]
counts = [message.usage_metadata for message in second if message.type == "ai"]

overflows = 0  # the error on which LangChain's agents summarise their history
for ask in (model.invoke, lambda text: list(model.stream(text))):
    try:
        ask("word " * 5000)
    except ContextOverflowError:
        overflows += 1

usage = [(each["input_tokens"], each["input_token_details"]["cache_read"]) for each in counts]
report([first[-1].text, second[-1].text], usage, overflows=overflows)
