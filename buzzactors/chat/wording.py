"""Words that every chat's prompts share."""

from buzzactors.chat.interface import PromptInput


def continuation_note(question: PromptInput) -> str:
    """What the agent must know when these messages do not simply start a turn."""
    if question.steering:
        return "This arrived while you were working. Take it into account, and answer it as well."
    if question.superseded:
        return (
            "Your last turn was interrupted because a newer message arrived. The earlier ones are "
            "quoted first; where they disagree, the newest replaces them."
        )
    if question.resumed:
        return (
            "Your last turn, on the message quoted below, was interrupted, and nobody has seen any "
            "of your answer. Its tools may already have run: check what is done before you repeat "
            "anything. Then finish, and give your whole answer."
        )
    return ""
