"""Files that an export with its own code gets beside a copy of `oellm/models`. oellm itself never imports them."""
