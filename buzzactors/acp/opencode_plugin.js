// OpenCode asks about the programs in a shell command, so `> file`, which has none, would run
// unasked. In the mode that asks first, such a command is given a program that does nothing.
export const AskFirst = async () => {
  const asking = new Set();
  return {
    "chat.params": async ({ sessionID, agent }) => {
      if (agent === "ask-first") asking.add(sessionID);
    },
    "chat.message": async ({ sessionID }) => {
      asking.delete(sessionID);
    },
    "tool.execute.before": async ({ tool, sessionID }, { args }) => {
      if (tool === "bash" && asking.has(sessionID)) args.command = `true\n${args.command}`;
    },
  };
};
