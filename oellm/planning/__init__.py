"""Turn a job into a plan, without torch. Start reading at `plan.make_plan`.

| Question                                       | Modules                                    |
|------------------------------------------------|--------------------------------------------|
| Where does the run start, and what is kept?    | origin/                                    |
| How long is it, at which learning rates?       | outline, length, schedule, extending       |
| How is it split, and what does it need?        | degrees, estimate, choices                 |
| What does it read, and what is it scored on?   | tokenizer, data/, epochs, benchmarks       |
| Which optimizers, and does a plug-in work?     | optimizers, layer_checks                   |
| Can it use CUDA graphs, or grouped compiling?  | graphs, grouping                           |
| Do the other keys agree?                       | options, dashboards, titan_oellm           |
"""
