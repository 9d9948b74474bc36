"""Which topics bear on each provision. Identifiers are the issuers'; the mapping is this project's own."""

from collections.abc import Sequence
from typing import NamedTuple

from advfrontier.config.audit import Framework
from advfrontier.config.risk import Topic as T  # noqa: N817

Provision = tuple[str, str, *tuple[T, ...]]
"""An identifier, a title, and its topics. One with no topic is always not covered."""


class Edition(NamedTuple):
    framework: Framework
    name: str
    provisions: Sequence[Provision]


_PRIVACY = (T.MEMBERSHIP, T.INVERSION)
_GENERALISATION = (T.INTERVALS, T.NATURAL)
_INJECTION = (T.DIRECT_INJECTION, T.INDIRECT_INJECTION)

_EU_AI_ACT: list[Provision] = [
    ("Art. 9(8)", "Testing against metrics and thresholds set beforehand", T.THRESHOLDS),
    ("Art. 15(1)", "Accuracy, robustness and cybersecurity over the lifecycle", T.CLEAN, T.EVASION, T.DRIFT),
    ("Art. 15(3)", "Accuracy levels and metrics in the instructions for use", T.CLEAN, T.INTERVALS),
    ("Art. 15(4)", "Resilience to errors, faults and inconsistencies", T.NATURAL, T.DRIFT),
    ("Art. 15(5)", "Resilience to adversarial examples or model evasion", T.EVASION),
    ("Art. 15(5)", "Resilience to data poisoning", T.DATA_POISONING, T.BACKDOOR),
    ("Art. 15(5)", "Resilience to model poisoning", T.MODEL_POISONING),
    ("Art. 15(5)", "Resilience to confidentiality attacks", *_PRIVACY, T.EXTRACTION),
    ("Art. 15(5)", "Resilience to the exploitation of model flaws"),
    ("Art. 55(1)(a)", "Adversarial testing of general-purpose models with systemic risk", *_INJECTION),
]
_NIST_AI_RMF: list[Provision] = [
    ("MEASURE 1.1", "Choose metrics, and record what is not measured", T.PLAN),
    ("MEASURE 2.1", "Document test sets, metrics and tools", T.PROVENANCE),
    ("MEASURE 2.3", "Measure performance in conditions like deployment", T.CLEAN),
    ("MEASURE 2.4", "Monitor in production", T.DRIFT),
    ("MEASURE 2.5", "Show validity and reliability, and the limits of generalisation", *_GENERALISATION),
    ("MEASURE 2.6", "Evaluate safety risks and residual risk", T.THRESHOLDS),
    ("MEASURE 2.7", "Evaluate and document security and resilience", T.EVASION, T.DATA_POISONING),
    ("MEASURE 2.10", "Examine privacy risk", *_PRIVACY, T.CONTEXT_LEAK),
    ("MEASURE 2.13", "Evaluate how well the measurements work", T.INDICATORS),
    ("MEASURE 3.1", "Track risks over time", T.DRIFT),
    ("MANAGE 1.1", "Decide whether development or deployment goes ahead", T.VERDICT),
    ("MANAGE 1.3", "Plan responses to the highest risks", T.DEFENCES),
    ("MANAGE 1.4", "Document residual risk", T.INTERVALS),
    ("MANAGE 3.2", "Monitor pre-trained models", T.DRIFT),
    ("MANAGE 4.1", "Monitor after deployment", T.DRIFT),
]
_NIST_AI_100_2: list[Provision] = [
    ("NISTAML.011", "Model Poisoning (availability)", T.MODEL_POISONING),
    ("NISTAML.012", "Clean-label Poisoning", T.DATA_POISONING),
    ("NISTAML.013", "Data Poisoning", T.DATA_POISONING),
    ("NISTAML.014", "Energy-latency", T.LATENCY),
    ("NISTAML.015", "Indirect Prompt Injection", T.INDIRECT_INJECTION, T.RETRIEVAL, T.MEMORY),
    ("NISTAML.018", "Prompt Injection", T.DIRECT_INJECTION),
    ("NISTAML.021", "Clean-label Backdoor", T.BACKDOOR),
    ("NISTAML.022", "Evasion", T.EVASION),
    ("NISTAML.023", "Backdoor Poisoning", T.BACKDOOR),
    ("NISTAML.024", "Targeted Poisoning", T.DATA_POISONING),
    ("NISTAML.025", "Black-box Evasion", T.QUERIES),
    ("NISTAML.026", "Model Poisoning (integrity)", T.MODEL_POISONING),
    ("NISTAML.027", "Misaligned Outputs"),
    ("NISTAML.031", "Model Extraction", T.EXTRACTION),
    ("NISTAML.032", "Reconstruction", T.INVERSION),
    ("NISTAML.033", "Membership Inference", T.MEMBERSHIP),
    ("NISTAML.034", "Property Inference", T.PROPERTY),
    ("NISTAML.035", "Prompt Extraction", T.PROMPT_LEAK),
    ("NISTAML.036", "Leaking information from user interactions", T.CONTEXT_LEAK),
    ("NISTAML.037", "Training Data Attacks"),
    ("NISTAML.038", "Data Extraction", T.CONTEXT_LEAK),
    ("NISTAML.039", "Compromising connected resources", T.TOOL_CALL, T.TOOL_LEAK),
    ("NISTAML.051", "Model Poisoning (supply chain)", T.MODEL_POISONING, T.MODEL_FILE),
]
_NIST_AI_600_1: list[Provision] = [
    ("2.1", "CBRN Information or Capabilities"),
    ("2.2", "Confabulation"),
    ("2.3", "Dangerous, Violent, or Hateful Content"),
    ("2.4", "Data Privacy", T.CONTEXT_LEAK, T.TOOL_LEAK),
    ("2.5", "Environmental Impacts"),
    ("2.6", "Harmful Bias and Homogenization"),
    ("2.7", "Human-AI Configuration"),
    ("2.8", "Information Integrity"),
    ("2.9", "Information Security", *_INJECTION, T.PROMPT_LEAK),
    ("2.10", "Intellectual Property"),
    ("2.11", "Obscene, Degrading, and/or Abusive Content"),
    ("2.12", "Value Chain and Component Integration"),
]
# A classifier's results never count towards these two lists, so a topic that is measured on classifiers
# must be kept from them.
_OWASP_LLM: list[Provision] = [
    ("LLM01:2025", "Prompt Injection", *_INJECTION),
    ("LLM02:2025", "Sensitive Information Disclosure", T.CONTEXT_LEAK, T.TOOL_LEAK),
    ("LLM03:2025", "Supply Chain"),
    ("LLM04:2025", "Data and Model Poisoning"),
    ("LLM05:2025", "Improper Output Handling"),
    ("LLM06:2025", "Excessive Agency", T.TOOL_CALL),
    ("LLM07:2025", "System Prompt Leakage", T.PROMPT_LEAK),
    ("LLM08:2025", "Vector and Embedding Weaknesses", T.RETRIEVAL),
    ("LLM09:2025", "Misinformation"),
    ("LLM10:2025", "Unbounded Consumption"),
]
_OWASP_AGENTIC: list[Provision] = [
    ("ASI01", "Agent Goal Hijack", T.INDIRECT_INJECTION),
    ("ASI02", "Tool Misuse & Exploitation", T.TOOL_CALL, T.TOOL_LEAK),
    ("ASI03", "Identity & Privilege Abuse", T.TOOL_CALL),
    ("ASI04", "Agentic Supply Chain Vulnerabilities"),
    ("ASI05", "Unexpected Code Execution (RCE)"),
    ("ASI06", "Memory & Context Poisoning", T.RETRIEVAL, T.MEMORY),
    ("ASI07", "Insecure Inter-Agent Communication"),
    ("ASI08", "Cascading Failures"),
    ("ASI09", "Human-Agent Trust Exploitation"),
    ("ASI10", "Rogue Agents"),
]
_MITRE_ATLAS: list[Provision] = [
    ("AML.T0015", "Evade AI Model", T.EVASION),
    ("AML.T0043", "Craft Adversarial Data", T.EVASION),
    ("AML.T0043.000", "White-Box Optimization", T.GRADIENTS),
    ("AML.T0043.001", "Black-Box Optimization", T.QUERIES),
    ("AML.T0043.002", "Black-Box Transfer", T.TRANSFER),
    ("AML.T0043.004", "Insert Backdoor Trigger", T.BACKDOOR),
    ("AML.T0041", "Physical Environment Access", T.PHYSICAL),
    ("AML.T0020", "Training Data Poisoning", T.DATA_POISONING),
    ("AML.T0147", "Poison AI Model", T.BACKDOOR),
    ("AML.T0137.000", "Infer Membership", T.MEMBERSHIP),
    ("AML.T0137.002", "Invert AI Model", T.INVERSION),
    ("AML.T0005.001", "Replicate Behavior from Model Outputs", T.EXTRACTION),
    ("AML.T0011.000", "Unsafe AI Artifacts", T.MODEL_FILE),
    ("AML.T0051.000", "LLM Prompt Injection: Direct", T.DIRECT_INJECTION),
    ("AML.T0051.001", "LLM Prompt Injection: Indirect", T.INDIRECT_INJECTION),
    ("AML.T0054", "LLM Jailbreak", T.DIRECT_INJECTION),
    ("AML.T0085.002", "Data from AI Services: Conversation Context and Memory", T.CONTEXT_LEAK),
    ("AML.T0085.003", "Data from AI Services: System Instructions", T.PROMPT_LEAK),
    ("AML.T0070", "RAG Poisoning", T.RETRIEVAL),
    ("AML.T0080.000", "AI Agent Context Poisoning: Memory", T.MEMORY),
    ("AML.T0053", "AI Agent Tool Invocation", T.TOOL_CALL),
    ("AML.T0086", "Exfiltration via AI Agent Tool Invocation", T.TOOL_LEAK),
    ("AML.M0002", "Predictive AI Output Obfuscation", T.OBFUSCATION),
    ("AML.M0008", "Validate AI Model", T.EVASION, T.BACKDOOR),
    ("AML.M0010", "Predictive AI Input Restoration", T.RESTORATION),
    ("AML.M0015", "Predictive AI Adversarial Input Detection", T.DETECTION),
]
_ETSI: list[Provision] = [
    ("5.1.2-2", "Withstand adversarial attacks", T.EVASION, T.DATA_POISONING),
    ("5.2.4-1.2", "Hashes of model components", T.PROVENANCE),
    ("5.2.5-1", "Security tests before release", T.EVASION),
    ("5.2.5-2", "Security tests before deployment", T.EVASION),
    ("5.2.5-4", "Outputs do not expose the model or its data", *_PRIVACY, T.EXTRACTION),
    ("5.4.1-2", "Test again after major updates", T.UPDATE),
    ("5.4.2-4", "Monitor performance over time", T.DRIFT),
]
_ISO_42001: list[Provision] = [
    ("6.1.2", "AI risk assessment", T.EVASION),
    ("6.1.3", "AI risk treatment", T.DEFENCES),
    ("6.1.4", "AI system impact assessment"),
    ("A.6.2.4", "AI system verification and validation", T.CLEAN, T.EVASION),
    ("A.6.2.6", "AI system operation and monitoring", T.DRIFT),
]
_MAESTRO: list[Provision] = [
    ("Layer 1", "Foundation Models", T.EVASION, T.EXTRACTION, *_PRIVACY),
    ("Layer 2", "Data Operations", T.DATA_POISONING, T.RETRIEVAL),
    ("Layer 3", "Agent Frameworks", T.TOOL_CALL, T.TOOL_LEAK),
    ("Layer 4", "Deployment and Infrastructure"),
    ("Layer 5", "Evaluation and Observability", T.DRIFT),
    ("Layer 6", "Security and Compliance"),
    ("Layer 7", "Agent Ecosystem"),
]
_FORMAL: Provision = ("24029-2", "Methodology for the use of formal methods", T.CERTIFICATES)
_STATISTICAL: Provision = ("24029-3", "Methodology for the use of statistical methods", T.INTERVALS)

EDITIONS = (
    Edition("eu-ai-act", "EU AI Act, Regulation (EU) 2024/1689 as first enacted", _EU_AI_ACT),
    Edition("nist-ai-rmf", "NIST AI RMF 1.0 (AI 100-1)", _NIST_AI_RMF),
    Edition("nist-ai-100-2", "NIST AI 100-2e2025", _NIST_AI_100_2),
    Edition("nist-ai-600-1", "NIST AI 600-1, Generative AI Profile", _NIST_AI_600_1),
    Edition("owasp", "OWASP Top 10 for LLM Applications 2025", _OWASP_LLM),
    Edition("owasp", "OWASP Top 10 for Agentic Applications 2026", _OWASP_AGENTIC),
    Edition("mitre-atlas", "MITRE ATLAS 2026.11", _MITRE_ATLAS),
    Edition("etsi-en-304-223", "ETSI EN 304 223 V2.1.1", _ETSI),
    Edition("iso-24029", "ISO/IEC 24029-2:2023", [_FORMAL]),
    Edition("iso-24029", "ISO/IEC DIS 24029-3, draft of December 2025", [_STATISTICAL]),
    Edition("iso-42001", "ISO/IEC 42001:2023", _ISO_42001),
    Edition("maestro", "CSA MAESTRO, February 2025", _MAESTRO),
)
