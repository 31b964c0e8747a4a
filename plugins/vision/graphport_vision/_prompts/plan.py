from graphport.plugin import Capabilities, Plan


def with_text_input(plan: Plan, capabilities: Capabilities) -> Plan:
    return plan
